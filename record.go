package payq

import (
	"encoding/binary"
	"errors"
	"math"
	"time"

	"github.com/payq/payq/internal/idset"
	"github.com/payq/payq/internal/spec"
)

// The journal's records, which docs/journal-format.md describes. Each gives an
// outcome and not a request, so a replay needs no settings and no clock. Users
// have these on disk: a change needs a new version of the format.
const (
	recordOpen        = 1
	recordSubmit      = 2
	recordUpdate      = 3
	recordFinish      = 4
	recordCancelGroup = 5
	recordRemember    = 6
)

// The flags of a standing.
const (
	flagDelivered = 1 << iota
	flagFinal
)

// What a record and its frame take beyond their text, near enough to time a compaction.
const (
	submitOverheadBytes   = 48
	rememberOverheadBytes = 28
)

func unfinishedBytes(e *entry) int64 {
	var p Payment
	e.payment(&p)
	size := submitOverheadBytes + len(p.ID) + len(p.Currency) + len(p.Group) + len(p.Body) + len(e.reason())
	for key, value := range p.Headers {
		size += len(key) + len(value)
	}
	return int64(size)
}

func finishedBytes(ids, idBytes int) int64 { return int64(ids*rememberOverheadBytes + idBytes) }

// finishingBytes is the change in a snapshot's size when e finishes.
func finishingBytes(e *entry) int64 { return finishedBytes(1, len(e.id)) - unfinishedBytes(e) }

func appendText[T string | []byte](b []byte, text T) []byte {
	return append(binary.AppendUvarint(b, uint64(len(text))), text...)
}

func appendWord[T instant | int64 | uint64](b []byte, word T) []byte {
	return binary.LittleEndian.AppendUint64(b, uint64(word))
}

func flagIf(set bool, flag byte) byte {
	if set {
		return flag
	}
	return 0
}

func openRecord(b []byte, afterCrash bool, generation uint64) []byte {
	return appendWord(append(b, recordOpen, flagIf(afterCrash, 1)), generation)
}

func submitRecord(b []byte, e *entry) []byte {
	var p Payment
	e.payment(&p)
	b = appendText(append(b, recordSubmit), p.ID)
	b = binary.AppendUvarint(b, uint64(p.Amount))
	b = appendText(appendText(b, p.Currency), p.Group)
	b = binary.AppendUvarint(append(b, byte(p.Priority)), uint64(p.Delay))
	b = binary.AppendUvarint(appendText(b, p.Body), uint64(len(p.Headers)))
	for key, value := range p.Headers {
		b = appendText(appendText(b, key), value)
	}
	return appendStanding(appendWord(b, e.submittedAt), e)
}

func updateRecord(b []byte, e *entry) []byte {
	return appendStanding(appendText(append(b, recordUpdate), e.id), e)
}

func finishRecord(b []byte, id string, state State, forgetAt instant) []byte {
	return appendWord(append(appendText(append(b, recordFinish), id), byte(state)), forgetAt)
}

func cancelGroupRecord(b []byte, group string, forgetAt instant) []byte {
	return appendWord(appendText(append(b, recordCancelGroup), group), forgetAt)
}

func rememberRecord(b, id []byte, f idset.Finished) []byte {
	b = append(appendText(append(b, recordRemember), id), f.State)
	return appendWord(appendWord(b, f.ForgetAt), f.Fingerprint)
}

// A standing is all that changes in an unfinished payment.
type standing struct {
	state      State
	flags      byte
	deliveries int32
	at         instant
	reason     []byte
	generation uint64 // in flight only
}

func appendStanding(b []byte, e *entry) []byte {
	inFlight := e.state == StateInFlight
	b = append(b, byte(e.state), flagIf(e.delivered, flagDelivered)|flagIf(inFlight && e.lastAttempt, flagFinal))
	b = appendText(appendWord(binary.AppendUvarint(b, uint64(e.deliveries)), e.at), e.reason())
	if inFlight {
		b = appendWord(b, e.generation())
	}
	return b
}

var errMalformed = errors.New("the record is malformed")

// A decoder reads a record's fields. Past the first fault it yields zeros, so
// one check at the end is enough.
type decoder struct {
	rest []byte
	bad  bool
}

func (d *decoder) require(ok bool) {
	if !ok {
		d.rest, d.bad = nil, true
	}
}

// end reports whether the whole record was read, and made sense.
func (d *decoder) end() error {
	if d.bad || len(d.rest) > 0 {
		return errMalformed
	}
	return nil
}

func (d *decoder) bytes(n uint64) []byte {
	if d.require(n <= uint64(len(d.rest))); d.bad {
		return nil
	}
	b := d.rest[:n]
	d.rest = d.rest[n:]
	return b
}

func (d *decoder) byte() byte {
	if b := d.bytes(1); !d.bad {
		return b[0]
	}
	return 0
}

func (d *decoder) word() uint64 {
	if b := d.bytes(8); !d.bad {
		return binary.LittleEndian.Uint64(b)
	}
	return 0
}

func (d *decoder) number(limit uint64) uint64 {
	n, size := binary.Uvarint(d.rest)
	if d.require(size > 0 && n <= limit); d.bad {
		return 0
	}
	d.rest = d.rest[size:]
	return n
}

// text returns bytes of the record's own.
func (d *decoder) text() []byte { return d.bytes(d.number(math.MaxUint32)) }

func (d *decoder) finishedState() State {
	state := State(d.byte())
	d.require(state.finished())
	return state
}

func (d *decoder) generation() uint64 {
	generation := d.word()
	d.require(generation <= math.MaxInt64)
	return generation
}

func (d *decoder) payment(p *Payment) {
	p.ID = string(d.text())
	p.Amount = int64(d.number(math.MaxInt64))
	p.Currency = string(d.text())
	p.Group = string(d.text())
	p.Priority = Priority(d.byte())
	p.Delay = time.Duration(d.number(math.MaxInt64))
	p.Body = string(d.text())
	for n := d.number(spec.MaxHeaders); n > 0 && !d.bad; n-- {
		if p.Headers == nil {
			p.Headers = map[string]string{}
		}
		key := string(d.text())
		p.Headers[key] = string(d.text())
	}
}

func (d *decoder) standing() standing {
	st := standing{state: State(d.byte()), flags: d.byte()}
	d.require(st.state.unfinished() && st.flags <= flagDelivered|flagFinal)
	st.deliveries = int32(d.number(math.MaxInt32))
	st.at = instant(d.word())
	st.reason = d.text()
	if st.state == StateInFlight {
		st.generation = d.generation()
	}
	return st
}
