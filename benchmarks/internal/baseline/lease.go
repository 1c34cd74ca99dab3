package baseline

import (
	"cmp"
	"container/heap"
	"context"
	"time"

	"github.com/payq/payq/internal/spec"
)

// Ack finishes the payment whose live lease has this receipt.
func (q *Queue) Ack(ctx context.Context, id, receipt string) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := q.checkCall(ctx, nil); err != nil {
		return err
	}
	q.expireLeases()
	return q.finish(id, receipt)
}

// AckBatch is Ack for each message, with one lock and one clock read.
func (q *Queue) AckBatch(ctx context.Context, ms []Message) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := q.checkCall(ctx, spec.CheckBatch(len(ms))); err != nil {
		return err
	}
	q.expireLeases()
	failures := batchFailures{size: len(ms)}
	for i := range ms {
		failures.record(i, q.finish(ms[i].ID, ms[i].Receipt))
	}
	return failures.err()
}

// ChangeVisibility moves the deadline of a live lease to d from now.
func (q *Queue) ChangeVisibility(ctx context.Context, id, receipt string, d time.Duration) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := q.checkCall(ctx, spec.CheckDuration("the visibility", d)); err != nil {
		return err
	}
	now := q.expireLeases()
	e := q.entries[id]
	if !e.leasedTo(receipt) {
		return receiptError(id)
	}
	q.setDeadline(e.item, now.Add(d))
	heap.Fix(&q.leases, e.item.heapIndex)
	q.sweepBy(e.item.deadline)
	return nil
}

// setDeadline also numbers the deadline, so that equal ones expire in order. The caller holds mu.
func (q *Queue) setDeadline(it *item, deadline time.Time) {
	q.deadlinesSet++
	it.deadline, it.deadlineSeq = deadline, q.deadlinesSet
}

// receiptError says why a receipt was refused. An id that has a lease is known to be
// valid, so only this path has to validate it.
func receiptError(id string) error { return cmp.Or(spec.CheckName("ID", id), spec.Stale(id)) }

func (e entry) leasedTo(receipt string) bool {
	return e.item != nil && receipt != "" && e.item.receipt == receipt
}

// finish acknowledges one payment. The caller holds mu.
func (q *Queue) finish(id, receipt string) error {
	e := q.entries[id]
	if !e.leasedTo(receipt) {
		return receiptError(id)
	}
	heap.Remove(&q.leases, e.item.heapIndex)
	q.entries[id] = entry{fingerprint: e.fingerprint}
	return nil
}

// expireLeases ends the leases that have run out, so that no answer depends on
// the sweeper, and returns the current time. The caller holds mu.
func (q *Queue) expireLeases() time.Time {
	now := time.Now()
	for len(q.leases) > 0 && !now.Before(q.leases[0].deadline) {
		it := heap.Pop(&q.leases).(*item)
		it.receipt = ""
		q.makeReady(it)
	}
	return now
}

// sweepBy makes the sweeper run at deadline or before. The caller holds mu.
func (q *Queue) sweepBy(deadline time.Time) {
	if q.sweepAt.IsZero() || deadline.Before(q.sweepAt) {
		q.sweepAt = deadline
		q.sweeper.Reset(time.Until(deadline))
	}
}

func (q *Queue) sweep() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.sweepAt = time.Time{}
	q.expireLeases()
	if len(q.leases) > 0 && !q.closed {
		q.sweepBy(q.leases[0].deadline)
	}
}

// leaseHeap is a heap.Interface with the earliest deadline on top.
type leaseHeap []*item

func (h leaseHeap) Len() int { return len(h) }

func (h leaseHeap) Less(i, j int) bool {
	if order := h[i].deadline.Compare(h[j].deadline); order != 0 {
		return order < 0
	}
	return h[i].deadlineSeq < h[j].deadlineSeq
}

func (h leaseHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].heapIndex, h[j].heapIndex = i, j
}

func (h *leaseHeap) Push(x any) {
	it := x.(*item)
	it.heapIndex = len(*h)
	*h = append(*h, it)
}

func (h *leaseHeap) Pop() any {
	last := len(*h) - 1
	it := (*h)[last]
	(*h)[last] = nil
	*h = (*h)[:last]
	return it
}
