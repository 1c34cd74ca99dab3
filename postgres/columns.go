package postgres

import (
	"encoding/binary"
	"errors"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/payq/payq"
)

// paymentColumns lists where the columns go that begin both a delivery and a status.
func paymentColumns(seq *int64, p *payq.Payment, deliveries *int, rest ...any) []any {
	return append([]any{
		seq, &p.ID, &p.Amount, &p.Currency, &p.Group, (*int8)(&p.Priority), (*int64)(&p.Delay),
		(*storedBytes)(&p.Body), (*storedHeaders)(&p.Headers), deliveries,
	}, rest...)
}

// storedTime reads a timestamptz column, and leaves the zero time for NULL.
type storedTime time.Time

// ScanTimestamptz implements pgtype.TimestamptzScanner.
func (t *storedTime) ScanTimestamptz(v pgtype.Timestamptz) error {
	*t = storedTime(v.Time)
	return nil
}

// storedBytes reads a bytea column into a string.
type storedBytes string

// ScanBytes implements pgtype.BytesScanner.
func (s *storedBytes) ScanBytes(b []byte) error {
	*s = storedBytes(b)
	return nil
}

var errHeaders = errors.New("the stored headers are malformed")

// encodeHeaders writes each key and value behind its length. Headers hold any
// bytes, which neither jsonb nor hstore can. The result is never nil, which would be NULL.
func encodeHeaders(headers map[string]string) []byte {
	encoded := []byte{}
	for key, value := range headers {
		encoded = append(binary.AppendUvarint(encoded, uint64(len(key))), key...)
		encoded = append(binary.AppendUvarint(encoded, uint64(len(value))), value...)
	}
	return encoded
}

// storedHeaders reads a column that encodeHeaders wrote.
type storedHeaders map[string]string

// ScanBytes implements pgtype.BytesScanner.
func (h *storedHeaders) ScanBytes(encoded []byte) error {
	if len(encoded) == 0 {
		return nil
	}
	*h = storedHeaders{}
	for len(encoded) > 0 {
		var pair [2]string
		for i := range pair {
			length, n := binary.Uvarint(encoded)
			if n <= 0 || length > uint64(len(encoded)-n) {
				return errHeaders
			}
			pair[i], encoded = string(encoded[n:][:length]), encoded[n:][length:]
		}
		(*h)[pair[0]] = pair[1]
	}
	return nil
}
