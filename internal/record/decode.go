package record

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/payq/payq/internal/spec"
)

// ErrMalformed says that a record doesn't have the layout of its kind.
var ErrMalformed = errors.New("the record is malformed")

// lastKind is the highest kind of record in each version of the format.
var lastKind = [...]Kind{1: Remember, 2: Pause}

// A Record is a decoded record of any kind. The fields that are set are the
// arguments of that kind's Append function.
type Record struct {
	Kind Kind
	Payment
	MutableState
	AfterCrash  bool
	ForgetAt    int64
	PausedUntil int64
	Outcome     []byte       // part of the data that was decoded
	Finished    []FinishedID // valid until the next Decode
}

// A FinishedID is one of the ids of a Remembered record.
type FinishedID struct {
	ID          string
	State       uint8
	Fingerprint uint64
	Outcome     []byte // part of the data that was decoded
}

// Decode reads a record from a file of the given version. Only outcomes refer to data.
func (r *Record) Decode(version int, data []byte) error {
	if version >= len(lastKind) {
		return fmt.Errorf("the records of format %d are unknown", version)
	}
	d := decoder{rest: data}
	*r = Record{Kind: Kind(d.byte()), Finished: r.Finished[:0]}
	if r.Kind == 0 || r.Kind > lastKind[version] {
		return fmt.Errorf("the record is of unknown kind %d", r.Kind)
	}
	switch r.Kind {
	case Open:
		r.AfterCrash, r.Generation = d.byteIn(0, 1) == 1, d.generation()
	case Submit:
		d.payment(&r.Payment)
		d.mutableState(&r.MutableState)
		if version > 1 && len(d.rest) > 0 {
			r.NotBefore = d.number(math.MaxInt64)
			d.require(r.NotBefore > 0)
		}
	case Update:
		r.ID = d.text()
		d.mutableState(&r.MutableState)
	case Finish:
		var forgetAt uint64
		r.ID = d.text()
		r.State, forgetAt, r.Outcome = d.finished(version)
		r.ForgetAt = int64(forgetAt)
	case Pause:
		r.PausedUntil = int64(d.word())
	case Remember:
		f := FinishedID{ID: string(d.id()), State: d.byteIn(stateCompleted, stateCanceled)}
		r.ForgetAt, f.Fingerprint = int64(d.word()), d.word()
		r.Kind, r.Finished = Remembered, append(r.Finished, f)
	case Remembered:
		r.ForgetAt = int64(d.word())
		for text := string(data); len(d.rest) > 0; { // one allocation for all the ids
			length := len(d.id())
			end := len(data) - len(d.rest)
			f := FinishedID{ID: text[end-length : end]}
			f.State, f.Fingerprint, f.Outcome = d.finished(version)
			r.Finished = append(r.Finished, f)
		}
	case SnapshotBegin:
		r.Generation = d.generation()
	case CancelGroup:
		r.Group, r.ForgetAt = d.text(), int64(d.word())
	}
	if d.failed || len(d.rest) > 0 {
		return ErrMalformed
	}
	return nil
}

// A decoder reads a record's fields in order. After the first error it returns
// zeros, so one check at the end is enough.
type decoder struct {
	rest   []byte
	failed bool
}

func (d *decoder) require(ok bool) {
	if !ok {
		d.rest, d.failed = nil, true
	}
}

func (d *decoder) bytes(n uint64) []byte {
	d.require(n <= uint64(len(d.rest)))
	if d.failed {
		return nil
	}
	b := d.rest[:n]
	d.rest = d.rest[n:]
	return b
}

func (d *decoder) byte() byte {
	if b := d.bytes(1); b != nil {
		return b[0]
	}
	return 0
}

func (d *decoder) byteIn(lowest, highest byte) byte {
	b := d.byte()
	d.require(lowest <= b && b <= highest)
	return b
}

func (d *decoder) word() uint64 {
	if b := d.bytes(8); b != nil {
		return binary.LittleEndian.Uint64(b)
	}
	return 0
}

func (d *decoder) number(limit uint64) uint64 {
	n, size := binary.Uvarint(d.rest)
	d.require(size > 0 && n <= limit)
	if d.failed {
		return 0
	}
	d.rest = d.rest[size:]
	return n
}

func (d *decoder) text() string { return string(d.bytes(d.number(math.MaxUint32))) }

func (d *decoder) id() []byte {
	id := d.bytes(d.number(spec.MaxNameBytes))
	d.require(len(id) > 0)
	return id
}

func (d *decoder) generation() uint64 {
	generation := d.word()
	d.require(generation <= math.MaxInt64)
	return generation
}

func (d *decoder) payment(p *Payment) {
	p.ID, p.Amount, p.Currency, p.Group = d.text(), int64(d.number(math.MaxInt64)), d.text(), d.text()
	p.Priority, p.Delay, p.Body = int8(d.byte()), time.Duration(d.number(math.MaxInt64)), d.text()
	packed := d.rest
	if headers := d.byteIn(0, spec.MaxHeaders); headers > 0 {
		for range 2 * int(headers) {
			d.bytes(d.number(spec.MaxHeaderBytes))
		}
		p.Headers = Headers(packed[:len(packed)-len(d.rest)])
	}
	p.SubmittedAt = int64(d.word())
}

func (d *decoder) mutableState(m *MutableState) {
	m.State = d.byteIn(1, stateDead)
	flags := d.byteIn(0, flagDelivered|flagLastAttempt)
	m.Delivered, m.LastAttempt = flags&flagDelivered != 0, flags&flagLastAttempt != 0
	m.Deliveries, m.At, m.Reason = int32(d.number(math.MaxInt32)), int64(d.word()), d.text()
	if m.State == stateInFlight {
		m.Generation = d.generation()
	}
}
