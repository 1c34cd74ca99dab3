package peers

import (
	"errors"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"github.com/payq/payq"
	"github.com/payq/payq/benchmarks/internal/load"
)

// pebbleAdapter is the adapter for pebbleQueue.
type pebbleAdapter struct{ *pebbleQueue }

func newPebbleAdapter(tb testing.TB, dir string, lease time.Duration) pebbleAdapter {
	q, err := openPebble(vfs.Default, dir, lease)
	require.NoError(tb, err)
	return pebbleAdapter{q}
}

func (q pebbleAdapter) send(ids load.IDs) error {
	ps := make([]payq.Payment, ids.Len())
	for i := range ps {
		ps[i] = payq.Payment{ID: ids.At(i), Amount: load.Amount, Currency: load.Currency, Body: load.Body}
	}
	refusals, err := q.submit(ps)
	return errors.Join(err, errors.Join(refusals...))
}

func (q pebbleAdapter) take(n int) (sum load.Checksum, err error) {
	for n > 0 {
		deliveries, err := q.receive(n)
		if err != nil {
			return 0, err
		}
		if err := q.ack(deliveries); err != nil {
			return 0, err
		}
		for _, d := range deliveries {
			sum += load.ChecksumOf(d.payment.id)
		}
		n -= len(deliveries)
	}
	return sum, nil
}
