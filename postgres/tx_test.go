package postgres

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/payq/payq"
)

// eachLevel runs a test on a new queue at each isolation level.
func eachLevel(t *testing.T, levels []pgx.TxIsoLevel, test func(*testing.T, *site, handle, pgx.TxIsoLevel)) {
	t.Parallel()
	for _, level := range levels {
		t.Run(string(level), func(t *testing.T) {
			s, q := newQueue(t)
			test(t, s, q, level)
			require.NoError(t, audit(q.Queue))
		})
	}
}

var (
	snapshotLevels = []pgx.TxIsoLevel{pgx.RepeatableRead, pgx.Serializable}
	allLevels      = append([]pgx.TxIsoLevel{pgx.ReadCommitted}, snapshotLevels...)
)

// shorten leaves a lease just long enough for the next call, and returns a wait for its end.
func shorten(q handle, m payq.Message) (outlast func()) {
	q.T.Helper()
	const length = 1500 * time.Millisecond
	q.MustChangeVisibility(m, length)
	end := time.Now().Add(length + 5*time.Millisecond)
	return func() { time.Sleep(time.Until(end)) }
}

func TestSubmitTxTakesEffectOnlyWithTheCommit(t *testing.T) {
	eachLevel(t, allLevels, func(t *testing.T, s *site, q handle, level pgx.TxIsoLevel) {
		p := payq.Payment{
			ID: `"a", {b}\`, Amount: 1, Currency: "NULL", Group: "NULL", Priority: payq.PriorityLow,
			Body: "\x00\xff\\x'", Headers: map[string]string{"\x00": "\xfe", "": ""},
		}
		tx := s.submitUncommitted(level, q, p)
		q.RequireEmpty()
		require.NoError(t, tx.Rollback(t.Context()))
		q.RequireUnknown(p.ID)

		tx = s.submitUncommitted(level, q, p)
		require.NoError(t, tx.Commit(t.Context()))
		require.Equal(t, p, q.Take(p.ID).Payment)
		q.RequireEmpty()
	})
}

func TestAckTxTakesEffectOnlyWithTheCommit(t *testing.T) {
	eachLevel(t, allLevels, func(t *testing.T, s *site, q handle, level pgx.TxIsoLevel) {
		q.MustSubmitBatch(inGroup("g", "g1"), inGroup("g", "g2"))
		m := q.Take("g1")
		tx := s.begin(level)
		require.NoError(t, q.AckTx(t.Context(), tx, m.ID, m.Receipt))
		q.RequireEmpty()
		require.NoError(t, tx.Rollback(t.Context()))
		q.RequireState(payq.StateInFlight, "g1")

		tx = s.begin(level)
		require.NoError(t, q.AckTx(t.Context(), tx, m.ID, m.Receipt))
		require.NoError(t, tx.Commit(t.Context()))
		q.RequireState(payq.StateCompleted, "g1")
		q.Take("g2")
	})
}

func TestRefusalsLeaveTheTransactionUsable(t *testing.T) {
	eachLevel(t, allLevels, func(t *testing.T, s *site, q handle, level pgx.TxIsoLevel) {
		ctx := t.Context()
		m := q.SubmitAndTake(pay("a"))
		tx := s.begin(level)
		require.ErrorIs(t, q.SubmitTx(ctx, tx, pay("a")), payq.ErrDuplicate)
		require.ErrorIs(t, q.SubmitTx(ctx, tx, inGroup("g", "a")), payq.ErrConflict)
		require.ErrorIs(t, q.SubmitTx(ctx, tx, pay("\x00")), payq.ErrInvalid)
		require.ErrorIs(t, q.AckTx(ctx, tx, "\x00", m.Receipt), payq.ErrInvalid)
		require.ErrorIs(t, q.AckTx(ctx, tx, "a", payq.Receipt{}), payq.ErrStaleReceipt)
		require.NoError(t, q.AckTx(ctx, tx, "a", m.Receipt))
		require.ErrorIs(t, q.AckTx(ctx, tx, "a", m.Receipt), payq.ErrStaleReceipt)
		require.NoError(t, q.SubmitTx(ctx, tx, inGroup("g", "b")))
		require.ErrorIs(t, q.SubmitTx(ctx, tx, inGroup("g", "b")), payq.ErrDuplicate)
		require.NoError(t, tx.Commit(ctx))
		q.RequireState(payq.StateCompleted, "a")
		q.Take("b")
	})
}

func TestTxCallsRefuseMissingAndEndedTransactions(t *testing.T) {
	t.Parallel()
	s, q := newQueue(t)
	ended := s.begin(pgx.ReadCommitted)
	require.NoError(t, ended.Commit(t.Context()))
	for _, tx := range []pgx.Tx{nil, ended} {
		require.ErrorIs(t, q.SubmitTx(t.Context(), tx, pay("a")), payq.ErrInvalid)
		require.ErrorIs(t, q.AckTx(t.Context(), tx, "a", payq.Receipt{}), payq.ErrInvalid)
	}

	tx := s.begin(pgx.ReadCommitted)
	canceled, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, q.SubmitTx(canceled, tx, pay("a")), context.Canceled)
	require.NoError(t, q.Close())
	require.ErrorIs(t, q.SubmitTx(t.Context(), tx, pay("a")), payq.ErrClosed)
	require.ErrorIs(t, q.AckTx(t.Context(), tx, "a", payq.Receipt{}), payq.ErrClosed)
	require.NoError(t, tx.Commit(t.Context()))
	require.Zero(t, s.rows("payq_ids"))
}

func TestTxCallsLeaveTheCallersSettingsAlone(t *testing.T) {
	t.Parallel()
	s, q := newQueue(t)
	tx := s.begin(pgx.ReadCommitted)
	settings := func() (all string) {
		require.NoError(t, tx.QueryRow(t.Context(), "SELECT string_agg(name || setting, ' ') FROM pg_settings").Scan(&all))
		return all
	}
	m := q.SubmitAndTake(pay("a"))
	before := settings()
	require.NoError(t, q.SubmitTx(t.Context(), tx, pay("b")))
	require.NoError(t, q.AckTx(t.Context(), tx, m.ID, m.Receipt))
	require.Equal(t, before, settings())
}

func TestAckTxHoldsThePaymentPastItsDeadline(t *testing.T) {
	t.Parallel()
	for name, maxDeliveries := range map[string]int{"with deliveries left": 0, "on the last delivery": 1} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, s := t.Context(), newSite(t)
			q := s.open(Config{MaxDeliveries: maxDeliveries})
			m := q.SubmitAndTake(inGroup("g", "a"))
			tx := s.begin(pgx.ReadCommitted)
			outlast := shorten(q, m)
			require.NoError(t, q.AckTx(ctx, tx, m.ID, m.Receipt))
			outlast()

			q.RequireEmpty()
			q.RequireState(payq.StateInFlight, "a")
			require.Equal(t, 1, q.MustStats().InFlight)
			_, err := q.Cancel(ctx, "a")
			require.ErrorIs(t, err, payq.ErrWrongState)
			_, err = q.CancelGroup(ctx, "g")
			require.ErrorIs(t, err, payq.ErrWrongState)
			require.ErrorIs(t, q.Redrive(ctx, "a"), payq.ErrWrongState)
			idle := start(t, func() error { return q.WaitIdle(ctx) })
			idle.RequireWaiting(moment)

			require.NoError(t, tx.Commit(ctx))
			require.NoError(t, idle.Result())
			require.Equal(t, payq.Stats{Remembered: 1, Submitted: 1, Delivered: 1, Acked: 1}, q.MustStats())
		})
	}
}

func TestRollbackPastTheDeadlineWakesAReceiverThatDidNotSpin(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	q, other := s.open(Config{}), s.open(Config{})
	m := q.SubmitAndTake(pay("a"))
	tx := s.begin(pgx.ReadCommitted)
	outlast := shorten(q, m)
	require.NoError(t, q.AckTx(t.Context(), tx, m.ID, m.Receipt))
	outlast()

	receive := expect(t, other, "a")
	calls, began := other.db.pool.Stat().AcquireCount(), time.Now()
	time.Sleep(time.Second)
	perSecond := float64(other.db.pool.Stat().AcquireCount()-calls) / time.Since(began).Seconds()
	require.Less(t, perSecond, 200.0)
	require.NoError(t, tx.Rollback(t.Context()))
	require.NoError(t, receive.Result())
}

func TestLeaseThatRunsOutInsideTheTransactionIsStale(t *testing.T) {
	eachLevel(t, allLevels, func(t *testing.T, s *site, q handle, level pgx.TxIsoLevel) {
		m := q.SubmitAndTake(inGroup("g", "a"))
		outlast := shorten(q, m)
		tx := s.begin(level)
		outlast()
		require.ErrorIs(t, q.AckTx(t.Context(), tx, m.ID, m.Receipt), payq.ErrStaleReceipt)
		q.MustAck(q.Take("a")) // the refusal holds no lock
	})
}

func TestClockIsReadAfterLocking(t *testing.T) {
	t.Parallel()
	s, q := newQueue(t)
	m := q.SubmitAndTake(inGroup("g", "g1"))
	holder, acker := s.begin(pgx.ReadCommitted), s.begin(pgx.ReadCommitted)
	require.NoError(t, q.SubmitTx(t.Context(), holder, inGroup("g", "g2")))
	outlast := shorten(q, m)
	late := start(t, func() error { return q.AckTx(t.Context(), acker, m.ID, m.Receipt) })
	s.awaitBlocked(1)
	outlast()
	require.NoError(t, holder.Commit(t.Context()))
	require.ErrorIs(t, late.Result(), payq.ErrStaleReceipt)
	q.MustAck(q.Take("g1")) // the refusal holds no lock
}

func TestGroupOrderIsCommitOrder(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), newSite(t)
	q := s.open(Config{})
	head := q.SubmitAndTake(inGroup("g", "g0"))

	second, first := s.begin(pgx.ReadCommitted), s.begin(pgx.ReadCommitted)
	require.NoError(t, q.SubmitTx(ctx, first, inGroup("g", "g1")))
	later := start(t, func() error {
		if err := q.SubmitTx(ctx, second, inGroup("g", "g2")); err != nil {
			return err
		}
		return second.Commit(ctx)
	})
	acking := start(t, func() error { return q.Ack(ctx, head.ID, head.Receipt) })
	s.awaitBlocked(2)
	require.NoError(t, first.Commit(ctx))
	require.NoError(t, later.Result())
	require.NoError(t, acking.Result())

	for _, id := range []string{"g1", "g2"} {
		m := q.Take(id)
		q.RequireEmpty()
		q.MustAck(m)
	}
	require.NoError(t, audit(q.Queue))
}

func TestSubmitWaitsForATransactionWithTheSameID(t *testing.T) {
	t.Parallel()
	s, q := newQueue(t)
	for id, want := range map[string]error{"committed": payq.ErrDuplicate, "rolled back": nil} {
		tx := s.submitUncommitted(pgx.ReadCommitted, q, pay(id))
		repeat := start(t, func() error { return q.Submit(t.Context(), pay(id)) })
		s.awaitBlocked(1)
		end := tx.Commit
		if want == nil {
			end = tx.Rollback
		}
		require.NoError(t, end(t.Context()))
		require.ErrorIs(t, repeat.Result(), want)
		q.Take(id)
		q.RequireEmpty()
	}
}

func TestCommitWakesReceiversOfEveryHandle(t *testing.T) {
	t.Parallel()
	s, q := newQueue(t)
	for name, receiver := range map[string]handle{"same": q, "other": s.open(Config{})} {
		first, second := inGroup(name, name+"1"), inGroup(name, name+"2")
		tx := s.submitUncommitted(pgx.ReadCommitted, q, first)
		require.NoError(t, q.SubmitTx(t.Context(), tx, second))
		var m payq.Message
		receive := start(t, func() (err error) {
			m, err = receiver.Receive(t.Context())
			return err
		})
		receive.RequireWaiting(moment)
		require.NoError(t, tx.Commit(t.Context()))
		require.NoError(t, receive.Result())

		tx = s.begin(pgx.ReadCommitted)
		require.NoError(t, q.AckTx(t.Context(), tx, m.ID, m.Receipt))
		receive = expect(t, receiver, second.ID)
		require.NoError(t, tx.Commit(t.Context()))
		require.NoError(t, receive.Result())
	}
}

func TestOldSnapshotGetsASerializationFailure(t *testing.T) {
	eachLevel(t, snapshotLevels, func(t *testing.T, s *site, q handle, level pgx.TxIsoLevel) {
		ctx := t.Context()
		requireFailure := func(meanwhile func(), call func(pgx.Tx) error) {
			t.Helper()
			tx := s.begin(level)
			meanwhile()
			err := call(tx)
			require.Equal(t, serializationFailure, sqlState(err), "%v", err)
			require.NotErrorIs(t, err, payq.ErrUnavailable)
			require.NoError(t, tx.Rollback(ctx))
		}
		submitting := func(p payq.Payment) func(pgx.Tx) error {
			return func(tx pgx.Tx) error { return q.SubmitTx(ctx, tx, p) }
		}
		var m payq.Message
		acking := func(tx pgx.Tx) error { return q.AckTx(ctx, tx, m.ID, m.Receipt) }

		// The snapshot misses: an id, a group's head, a lease, a successor, a renewal.
		requireFailure(func() { q.MustSubmitBatch(pay("a")) }, submitting(pay("a")))
		requireFailure(func() { q.MustSubmitBatch(inGroup("g", "g1")) }, submitting(inGroup("g", "g2")))
		requireFailure(func() { m = q.Take("g1", payq.FromGroup("g")) }, acking)
		requireFailure(func() { q.MustSubmitBatch(inGroup("g", "g2")) }, acking)
		outlast := shorten(q, m)
		requireFailure(func() {
			q.MustChangeVisibility(m, long)
			outlast()
		}, acking)
	})
}

func TestSubmitTxToAGroupThatEmptiedAfterItsSnapshot(t *testing.T) {
	eachLevel(t, allLevels, func(t *testing.T, s *site, q handle, level pgx.TxIsoLevel) {
		q.MustSubmitBatch(inGroup("g", "g1"))
		tx := s.begin(level)
		q.MustAck(q.Take("g1"))
		require.NoError(t, q.SubmitTx(t.Context(), tx, inGroup("g", "g2")))
		require.NoError(t, tx.Commit(t.Context()))
		q.Take("g2")
	})
}
