package baseline

import (
	"container/heap"
	"context"
	"maps"
	"time"

	"github.com/google/uuid"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/spec"
)

// Message is payq.Message with a UUID for a receipt.
type Message struct {
	payq.Payment
	Receipt     string
	Deliveries  int
	SubmittedAt time.Time
	Deadline    time.Time
}

// Receive waits for the oldest ready payment and leases it.
func (q *Queue) Receive(ctx context.Context, opts ...payq.ReceiveOption) (Message, error) {
	var m [1]Message
	_, err := q.receive(ctx, m[:], true, opts)
	return m[0], err
}

// TryReceive is Receive, with payq.ErrEmpty in place of waiting.
func (q *Queue) TryReceive(ctx context.Context, opts ...payq.ReceiveOption) (Message, error) {
	var m [1]Message
	_, err := q.receive(ctx, m[:], false, opts)
	return m[0], err
}

// ReceiveBatch waits for one payment, then leases as many as are ready and fit
// in dst, with one lock and one clock read.
func (q *Queue) ReceiveBatch(ctx context.Context, dst []Message, opts ...payq.ReceiveOption) (int, error) {
	return q.receive(ctx, dst, true, opts)
}

func (q *Queue) receive(ctx context.Context, dst []Message, wait bool, opts []payq.ReceiveOption) (int, error) {
	terms := spec.Terms{Visibility: q.visibility}
	invalid := spec.CheckDestination(len(dst))
	if invalid == nil {
		invalid = spec.ApplyOptions(&terms, opts)
	}
	// A UUID costs more than the rest of a lease, so it is made before locking.
	for i := range dst {
		dst[i].Receipt = uuid.NewString()
	}

	q.mu.Lock()
	defer q.mu.Unlock()
	err := q.checkCall(ctx, invalid)
	for err == nil {
		now := q.expireLeases()
		switch {
		case q.ready.Len() > 0:
			return q.lease(dst, now.Add(terms.Visibility)), nil
		case wait:
			err = q.await(ctx)
		default:
			err = payq.ErrEmpty
		}
	}
	clear(dst)
	return 0, err
}

// await sleeps until a payment may be ready. The caller holds mu.
func (q *Queue) await(ctx context.Context) error {
	if ctx.Done() != nil {
		defer context.AfterFunc(ctx, q.wakeAll)()
	}
	q.arrived.Wait()
	err := q.checkCall(ctx, nil)
	if err != nil {
		q.arrived.Signal() // this receiver may have taken another's wake-up
	}
	return err
}

func (q *Queue) wakeAll() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.arrived.Broadcast()
}

// lease fills dst, whose receipts are set, from the ready list. The caller holds mu.
func (q *Queue) lease(dst []Message, deadline time.Time) int {
	n := min(len(dst), q.ready.Len())
	for i := range n {
		m, it := &dst[i], q.ready.Remove(q.ready.Front()).(*item)
		it.deliveries++
		it.receipt = m.Receipt
		q.setDeadline(it, deadline)
		heap.Push(&q.leases, it)

		m.Payment = it.payment
		m.Headers = maps.Clone(it.payment.Headers)
		m.Deliveries, m.SubmittedAt, m.Deadline = it.deliveries, it.submittedAt, deadline
	}
	q.sweepBy(deadline)
	return n
}
