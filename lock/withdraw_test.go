package lock_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/payq/payq/internal/backend"
	"github.com/payq/payq/internal/queuetest"
	"github.com/payq/payq/lock"
)

// giveUpAt has a waiter give up just before its nth receive, after meanwhile has run.
func giveUpAt(t *testing.T, q backend.Queue, n int, meanwhile func()) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	faulty := queuetest.NewFaulty(q)
	faulty.Inject("Receive", func(_ context.Context, call func() error) error {
		if faulty.Count("Receive") == n {
			meanwhile()
			cancel()
		}
		return call()
	})
	_, err := lock.Acquire(ctx, faulty, "r", ttl)
	require.ErrorIs(t, err, context.Canceled)
}

func takeTurns(t *testing.T, q lock.Queue, n int) {
	for range n {
		require.NoError(t, acquire(t, q).Release(t.Context()))
	}
}

func TestWaiterWhoseRequestWasUsedAndForgottenLeavesNothing(t *testing.T) {
	bubble(t, func(t *testing.T, q *queuetest.Faulty) {
		giveUpAt(t, q, 1, func() {
			takeTurns(t, q, 1)
			time.Sleep(3 * config.Retention)
		})
		takeTurns(t, q, 2)
		requireEmpty(t, q)
	})
}

func TestWaiterThatGivesUpHandsOnAWithdrawalThatItTook(t *testing.T) {
	bubble(t, func(t *testing.T, q *queuetest.Faulty) {
		giveUpAt(t, q, 1, func() { takeTurns(t, q, 1) })
		takeTurns(t, q, 1) // the withdrawal is now the head
		giveUpAt(t, q, 2, func() {})
		takeTurns(t, q, 2)
		requireEmpty(t, q)
	})
}
