package load

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/payq/payq"
)

// Plain is the Contender for payq.ConcurrentPaymentQueue. That interface has no batches,
// so the batch size is ignored. Its Receive never waits, so a workload must keep a backlog.
type Plain struct{ *payq.ConcurrentPaymentQueue }

var errRefused = errors.New("ConcurrentPaymentQueue returned false")

// NewPlain returns a contender on a new ConcurrentPaymentQueue.
func NewPlain(tb testing.TB) Plain {
	q, err := payq.NewConcurrentPaymentQueue(Timeout)
	require.NoError(tb, err)
	return Plain{q}
}

// Submit implements Contender.
func (c Plain) Submit(ids IDs, _ int) error {
	for i := range ids.Len() {
		if !c.ConcurrentPaymentQueue.Submit(ids.At(i), Amount) {
			return errRefused
		}
	}
	return nil
}

// Consume implements Contender.
func (c Plain) Consume(n, _ int) (sum Checksum, err error) {
	for range n {
		id, _, receipt, ok := c.Receive()
		if !ok {
			return 0, errRefused
		}
		if !c.Ack(id, receipt) {
			return 0, errRefused
		}
		sum += ChecksumOf(id)
	}
	return sum, nil
}

// Cycle implements Contender.
func (c Plain) Cycle(ids IDs, _ int) (sum Checksum, err error) {
	for i := range ids.Len() {
		if err := c.Submit(ids.Slice(i, i+1), 1); err != nil {
			return 0, err
		}
		received, err := c.Consume(1, 1)
		if err != nil {
			return 0, err
		}
		sum += received
	}
	return sum, nil
}
