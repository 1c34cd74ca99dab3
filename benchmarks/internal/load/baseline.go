package load

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/payq/payq"
	"github.com/payq/payq/benchmarks/internal/baseline"
)

// Baseline is the Contender for the one-mutex queue. It has loops of its own
// because its messages are of another type, and converting them would slow it.
type Baseline struct{ *baseline.Queue }

// NewBaseline returns a contender on a new one-mutex queue.
func NewBaseline(tb testing.TB) Baseline {
	q, err := baseline.New(0)
	require.NoError(tb, err)
	return Baseline{q}
}

// Submit implements Contender.
func (c Baseline) Submit(ids IDs, batch int) error {
	ps := newPayments(batch, "")
	for part := range ids.Batches(batch) {
		if err := c.submit(ps, part); err != nil {
			return err
		}
	}
	return nil
}

// Consume implements Contender.
func (c Baseline) Consume(n, batch int) (Checksum, error) {
	return c.consume(make([]baseline.Message, batch), n)
}

// Cycle implements Contender.
func (c Baseline) Cycle(ids IDs, batch int) (sum Checksum, err error) {
	if batch > 1 {
		return c.cycleBatches(ids, batch)
	}
	ctx, p := context.Background(), payq.Payment{Amount: Amount, Currency: Currency}
	for i := range ids.Len() {
		p.ID = ids.At(i)
		if err := c.Queue.Submit(ctx, p); err != nil {
			return 0, err
		}
		m, err := c.Receive(ctx)
		if err != nil {
			return 0, err
		}
		if err := c.Ack(ctx, m.ID, m.Receipt); err != nil {
			return 0, err
		}
		sum += ChecksumOf(m.ID)
	}
	return sum, nil
}

func (c Baseline) cycleBatches(ids IDs, batch int) (sum Checksum, err error) {
	ps, ms := newPayments(batch, ""), make([]baseline.Message, batch)
	for part := range ids.Batches(batch) {
		if err := c.submit(ps, part); err != nil {
			return 0, err
		}
		received, err := c.consume(ms, part.Len())
		if err != nil {
			return 0, err
		}
		sum += received
	}
	return sum, nil
}

// submit submits ids in one call, using ps as its buffer.
func (c Baseline) submit(ps []payq.Payment, ids IDs) error {
	for i := range ids.Len() {
		ps[i].ID = ids.At(i)
	}
	if len(ps) == 1 {
		return c.Queue.Submit(context.Background(), ps[0])
	}
	return c.SubmitBatch(context.Background(), ps[:ids.Len()])
}

// consume receives and acknowledges n payments, using ms as its buffer. It needs no
// separate path for single calls, because the baseline's Receive is a batch of one.
func (c Baseline) consume(ms []baseline.Message, n int) (sum Checksum, err error) {
	ctx := context.Background()
	for n > 0 {
		got, err := c.ReceiveBatch(ctx, ms[:min(n, len(ms))])
		if err != nil {
			return 0, err
		}
		if err := c.AckBatch(ctx, ms[:got]); err != nil {
			return 0, err
		}
		for i := range got {
			sum += ChecksumOf(ms[i].ID)
		}
		n -= got
	}
	return sum, nil
}
