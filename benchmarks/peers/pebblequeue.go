package peers

import (
	"bytes"
	"container/list"
	"encoding/binary"
	"errors"
	"sync"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/spec"
)

// pebbleQueue is a payment queue written directly on Pebble, with synced submits and acks,
// leases and remembered ids. It has no groups, priorities, delays or dead letters.
//
// Like payq, it keeps its state in memory and reads the disk only when it opens. Each payment has
// one key, its sequence number, so Pebble's inserts stay close together and no submit has to look an
// id up on disk. An ack overwrites the payment with just its id and fingerprint.
//
// No call commits while it holds mu, so Pebble can sync many concurrent commits with one fsync.
type pebbleQueue struct {
	db         *pebble.DB
	visibility time.Duration
	calls      sync.WaitGroup // Close waits for these, because Pebble panics if it is used after its own Close.
	closeOnce  sync.Once

	mu       sync.Mutex
	ids      map[string]pebbleID // Every id that was ever accepted.
	unsynced map[uint64]bool     // The calls of submit that are still committing.
	synced   sync.Cond           // Signals that a call has left unsynced.
	ready    []*pebblePayment
	arrived  sync.Cond   // Signals that a payment may be ready.
	leases   list.List   // Of *pebblePayment. All leases are equally long, so the first ends first.
	expiry   *time.Timer // Wakes the receivers when the first lease ends.
	stopped  error       // Set by Close, or by a submit whose commit failed.

	lastSeq, lastCall, lastReceipt uint64
}

type pebbleID struct {
	fingerprint uint64
	call        uint64 // The call of submit that accepted it. Zero if that was before the queue was opened.
}

type pebblePayment struct {
	id, currency, body string
	amount             int64 // Zero in the record of a finished payment.
	fingerprint        uint64
	seq, deliveries    uint64
	receipt            uint64 // Zero unless the payment is leased.
	deadline           time.Time
	lease              *list.Element
}

// A pebbleDelivery is one lease. The payment's id, amount, currency and body never change, so its holder may read them.
type pebbleDelivery struct {
	payment         *pebblePayment
	number, receipt uint64
}

// quietLogger drops Pebble's informational messages, which would mix with a benchmark's results.
type quietLogger struct{ pebble.Logger }

func (quietLogger) Infof(string, ...any) {}

// openPebble restores every unfinished payment as ready, so leases end with a restart.
func openPebble(fs vfs.FS, dir string, visibility time.Duration) (*pebbleQueue, error) {
	opts := &pebble.Options{
		FS: fs, Logger: quietLogger{pebble.DefaultLogger}, FormatMajorVersion: pebble.FormatNewest,
		// With the default of 4 MiB, flushes and compactions make batches take about 1.5 times as long.
		MemTableSize: 64 << 20, MemTableStopWritesThreshold: 4,
	}
	db, err := pebble.Open(dir, opts)
	if err != nil {
		return nil, err
	}
	q := &pebbleQueue{db: db, visibility: visibility, ids: map[string]pebbleID{}, unsynced: map[uint64]bool{}}
	q.synced.L, q.arrived.L = &q.mu, &q.mu
	q.expiry = time.AfterFunc(visibility, func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.arrived.Broadcast()
	})
	if err := q.restore(); err != nil {
		return nil, errors.Join(err, q.Close())
	}
	return q, nil
}

func (q *pebbleQueue) restore() error {
	iter, err := q.db.NewIter(nil)
	if err != nil {
		return err
	}
	for iter.First(); iter.Valid(); iter.Next() {
		p := decodePebblePayment(iter.Key(), iter.Value())
		q.ids[p.id], q.lastSeq = pebbleID{fingerprint: p.fingerprint}, p.seq
		if p.amount > 0 {
			q.ready = append(q.ready, p)
		}
	}
	return iter.Close()
}

// store encodes the payment straight into the batch, as three numbers and three texts. A zero
// byte ends the id and the currency, since validation refuses control characters in both.
func (p *pebblePayment) store(batch *pebble.Batch) error {
	op := batch.SetDeferred(8, 3*8+len(p.id)+1+len(p.currency)+1+len(p.body))
	binary.BigEndian.PutUint64(op.Key, p.seq)
	value := binary.BigEndian.AppendUint64(op.Value[:0], p.fingerprint)
	value = binary.BigEndian.AppendUint64(value, p.deliveries)
	value = binary.BigEndian.AppendUint64(value, uint64(p.amount))
	value = append(append(value, p.id...), 0)
	value = append(append(value, p.currency...), 0)
	copy(op.Value[len(value):], p.body)
	return op.Finish()
}

func decodePebblePayment(key, value []byte) *pebblePayment {
	number, texts := binary.BigEndian.Uint64, bytes.SplitN(value[3*8:], []byte{0}, 3)
	return &pebblePayment{
		seq: number(key), fingerprint: number(value), deliveries: number(value[8:]), amount: int64(number(value[16:])),
		id: string(texts[0]), currency: string(texts[1]), body: string(texts[2]),
	}
}

// submit returns once the new payments are synced, and so are the originals of any repeats.
// refusals has an entry for each payment, which is nil if the payment was accepted.
func (q *pebbleQueue) submit(ps []payq.Payment) (refusals []error, err error) {
	refusals, payments := make([]error, len(ps)), make([]pebblePayment, len(ps))
	for i := range ps {
		p := &ps[i]
		refusals[i] = p.Validate()
		payments[i] = pebblePayment{
			id: p.ID, amount: p.Amount, currency: p.Currency, body: p.Body,
			fingerprint: spec.Fingerprint(p.Amount, p.Currency, p.Group, p.Body),
		}
	}
	call, originals, err := q.claimIDs(payments, refusals)
	if err != nil {
		return nil, err
	}
	defer q.calls.Done()
	batch := q.db.NewBatch()
	for i := range payments {
		if refusals[i] == nil {
			err = errors.Join(err, payments[i].store(batch))
		}
	}
	err = errors.Join(err, batch.Commit(pebble.Sync), batch.Close())

	q.mu.Lock()
	defer q.mu.Unlock()
	delete(q.unsynced, call)
	q.synced.Broadcast()
	if err != nil {
		q.stop(err) // The claimed ids may or may not be on disk, so no later answer could be trusted.
		return nil, err
	}
	for i := range payments {
		if refusals[i] == nil {
			q.ready = append(q.ready, &payments[i])
			q.arrived.Signal()
		}
	}
	for _, original := range originals {
		for q.unsynced[original] {
			q.synced.Wait()
		}
	}
	return refusals, q.stopped
}

// claimIDs numbers the valid payments whose ids are new, refuses the repeats, and adds the call to q.calls.
// It returns a number for this call, and the numbers of the calls that accepted the repeated ids.
func (q *pebbleQueue) claimIDs(payments []pebblePayment, refusals []error) (call uint64, originals []uint64, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.stopped != nil {
		return 0, nil, q.stopped
	}
	q.calls.Add(1)
	q.lastCall++
	q.unsynced[q.lastCall] = true
	for i := range payments {
		p := &payments[i]
		first, repeated := q.ids[p.id]
		switch {
		case refusals[i] != nil:
		case repeated:
			refusals[i], originals = spec.Repeat(p.id, first.fingerprint == p.fingerprint), append(originals, first.call)
		default:
			q.lastSeq++
			p.seq, q.ids[p.id] = q.lastSeq, pebbleID{p.fingerprint, q.lastCall}
		}
	}
	return q.lastCall, originals, nil
}

// receive waits for a payment, and leases up to limit of them. Like payq, it records the
// deliveries without an fsync. The leases start only after that write. Otherwise one might expire
// and be acknowledged by another consumer first, and the write would bring the payment back.
func (q *pebbleQueue) receive(limit int) ([]pebbleDelivery, error) {
	deliveries, err := q.takeReady(limit)
	if err != nil {
		return nil, err
	}
	defer q.calls.Done()
	batch := q.db.NewBatch()
	for _, d := range deliveries {
		d.payment.deliveries++
		err = errors.Join(err, d.payment.store(batch))
	}
	// After an error the leases still start, so that the payments come back when they expire.
	err = errors.Join(err, batch.Commit(pebble.NoSync), batch.Close())

	q.mu.Lock()
	defer q.mu.Unlock()
	if q.leases.Len() == 0 {
		q.expiry.Reset(q.visibility)
	}
	deadline := time.Now().Add(q.visibility)
	for i := range deliveries {
		q.lastReceipt++
		p := deliveries[i].payment
		p.receipt, p.deadline, p.lease = q.lastReceipt, deadline, q.leases.PushBack(p)
		deliveries[i].number, deliveries[i].receipt = p.deliveries, p.receipt
	}
	return deliveries, err
}

// takeReady waits for a payment, removes up to limit of them from the ready list, and adds the call to q.calls.
func (q *pebbleQueue) takeReady(limit int) ([]pebbleDelivery, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.expireLeases()
	for len(q.ready) == 0 && q.stopped == nil {
		if first := q.leases.Front(); first != nil {
			q.expiry.Reset(time.Until(first.Value.(*pebblePayment).deadline))
		}
		q.arrived.Wait()
		q.expireLeases()
	}
	if q.stopped != nil {
		return nil, q.stopped
	}
	deliveries := make([]pebbleDelivery, min(limit, len(q.ready)))
	for i := range deliveries {
		deliveries[i].payment = q.ready[i]
	}
	q.ready = q.ready[len(deliveries):]
	q.calls.Add(1)
	return deliveries, nil
}

// expireLeases makes the payments whose leases have ended ready again. The caller holds mu.
func (q *pebbleQueue) expireLeases() {
	now := time.Now()
	for q.leases.Len() > 0 {
		p := q.leases.Front().Value.(*pebblePayment)
		if now.Before(p.deadline) {
			return
		}
		q.leases.Remove(p.lease)
		p.receipt = 0
		q.ready = append(q.ready, p)
		q.arrived.Signal()
	}
}

// ack finishes the deliveries whose leases are live, and returns once that is synced.
// If any other delivery was among them, the error matches payq.ErrStaleReceipt.
func (q *pebbleQueue) ack(deliveries []pebbleDelivery) (err error) {
	q.mu.Lock()
	if q.stopped != nil {
		defer q.mu.Unlock()
		return q.stopped
	}
	q.calls.Add(1)
	defer q.calls.Done()
	q.expireLeases()
	batch := q.db.NewBatch()
	for _, d := range deliveries {
		p := d.payment
		if p.receipt != d.receipt {
			err = errors.Join(err, spec.Stale(p.id))
			continue
		}
		q.leases.Remove(p.lease)
		p.receipt = 0
		finished := pebblePayment{seq: p.seq, id: p.id, fingerprint: p.fingerprint}
		err = errors.Join(err, finished.store(batch))
	}
	q.mu.Unlock()
	return errors.Join(err, batch.Commit(pebble.Sync), batch.Close())
}

// stop makes waiting receivers and all later calls return err. The caller holds mu.
func (q *pebbleQueue) stop(err error) {
	q.stopped = err
	q.arrived.Broadcast()
}

// Close wakes every waiting receiver, and closes Pebble once the running calls have returned.
func (q *pebbleQueue) Close() (err error) {
	q.closeOnce.Do(func() {
		q.mu.Lock()
		q.stop(payq.ErrClosed)
		q.mu.Unlock()
		q.calls.Wait()
		q.expiry.Stop()
		err = q.db.Close()
	})
	return err
}
