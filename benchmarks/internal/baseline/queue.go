// Package baseline is the usual way to build a queue with visibility timeouts,
// and what payq is measured against: one mutex around a map of entries, a
// container/list and a container/heap, with a UUID for each receipt.
//
// It keeps payq's rules for identity, leases, batches and waiting, and has no
// groups, priorities, delays or dead letters. It validates, fingerprints,
// allocates and makes UUIDs before it takes the mutex.
package baseline

import (
	"cmp"
	"container/list"
	"context"
	"maps"
	"sync"
	"time"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/spec"
)

// Queue is a payment queue behind one mutex.
type Queue struct {
	visibility time.Duration

	mu           sync.Mutex
	entries      map[string]entry // every id ever accepted
	ready        list.List        // of *item, oldest first
	leases       leaseHeap
	deadlinesSet uint64      // the number of deadlines ever set
	arrived      sync.Cond   // signaled once for each payment that becomes ready
	sweeper      *time.Timer // ends leases for receivers that wait
	sweepAt      time.Time   // zero while the sweeper isn't armed
	closed       bool
}

type entry struct {
	fingerprint uint64
	item        *item // nil once acknowledged, so that the payment is freed
}

// An item is in the ready list or the lease heap, never both.
type item struct {
	payment     payq.Payment
	submittedAt time.Time
	deliveries  int
	receipt     string // empty unless leased
	deadline    time.Time
	deadlineSeq uint64 // orders equal deadlines
	heapIndex   int
}

// New returns an empty queue. A visibility of zero means payq's default.
func New(visibility time.Duration) (*Queue, error) {
	if err := spec.CheckDuration("VisibilityTimeout", visibility); err != nil {
		return nil, err
	}
	q := &Queue{
		visibility: cmp.Or(visibility, spec.DefaultVisibility),
		entries:    make(map[string]entry),
	}
	q.arrived.L = &q.mu
	q.sweeper = time.AfterFunc(spec.MaxDuration, q.sweep)
	q.sweeper.Stop()
	return q, nil
}

// Close wakes every waiting receiver, and makes every later call fail.
func (q *Queue) Close() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	q.sweeper.Stop()
	q.arrived.Broadcast()
	return nil
}

// Submit accepts a payment whose id is new.
func (q *Queue) Submit(ctx context.Context, p payq.Payment) error {
	e, invalid := newEntry(&p)
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := q.checkCall(ctx, invalid); err != nil {
		return err
	}
	return q.accept(e, q.expireLeases())
}

// SubmitBatch is Submit for each payment, with one lock and one clock read.
func (q *Queue) SubmitBatch(ctx context.Context, ps []payq.Payment) error {
	failures := batchFailures{size: len(ps)}
	entries := make([]entry, len(ps))
	for i := range ps {
		var err error
		entries[i], err = newEntry(&ps[i])
		failures.record(i, err)
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := q.checkCall(ctx, spec.CheckBatch(len(ps))); err != nil {
		return err
	}
	now := q.expireLeases()
	for i, e := range entries {
		if e.item != nil {
			failures.record(i, q.accept(e, now))
		}
	}
	return failures.err()
}

func newEntry(p *payq.Payment) (entry, error) {
	if err := p.Validate(); err != nil {
		return entry{}, err
	}
	it := &item{payment: *p}
	it.payment.Headers = nil
	if len(p.Headers) > 0 {
		it.payment.Headers = maps.Clone(p.Headers)
	}
	return entry{spec.Fingerprint(p.Amount, p.Currency, p.Group, p.Body), it}, nil
}

// checkCall returns the error that refuses a whole call, in the same order of precedence
// as payq: a closed queue, the context, then invalid arguments. The caller holds mu.
func (q *Queue) checkCall(ctx context.Context, invalid error) error {
	if q.closed {
		return payq.ErrClosed
	}
	if err := spec.ContextErr(ctx); err != nil {
		return err
	}
	return invalid
}

// accept adds a payment unless its id is known. The caller holds mu.
func (q *Queue) accept(e entry, now time.Time) error {
	id := e.item.payment.ID
	if first, known := q.entries[id]; known {
		return spec.Repeat(id, first.fingerprint == e.fingerprint)
	}
	e.item.submittedAt = now
	q.entries[id] = e
	q.makeReady(e.item)
	return nil
}

// makeReady queues the item and wakes one receiver. The caller holds mu.
func (q *Queue) makeReady(it *item) {
	q.ready.PushBack(it)
	q.arrived.Signal()
}

// batchFailures allocates only once an item fails.
type batchFailures struct {
	size int
	errs []error
}

func (f *batchFailures) record(i int, err error) {
	if err == nil {
		return
	}
	if f.errs == nil {
		f.errs = make([]error, f.size)
	}
	f.errs[i] = err
}

func (f *batchFailures) err() error {
	if f.errs == nil {
		return nil
	}
	return &payq.BatchError{Errs: f.errs}
}
