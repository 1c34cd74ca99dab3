package postgres

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/queuetest"
	"github.com/payq/payq/worker"
)

type txFunc = func(context.Context, pgx.Tx, payq.Message) error

// ledger makes a table with no key, which would show a second write, and returns its writer.
func (s *site) ledger() txFunc {
	s.exec("CREATE TABLE " + s.table("ledger") + " (n serial, id text, grp text)")
	return func(ctx context.Context, tx pgx.Tx, m payq.Message) error {
		_, err := tx.Exec(ctx, "INSERT INTO "+s.table("ledger")+" (id, grp) VALUES ($1, $2)", pgx.QueryExecModeExec, m.ID, m.Group)
		return err
	}
}

// work runs a worker until the test ends.
func work(t *testing.T, q handle, h worker.Handler, cfg worker.Config) {
	cfg.Logger = slog.New(slog.DiscardHandler)
	cfg.Backoff = func(int) time.Duration { return 0 }
	run := start(t, func() error { return worker.Run(t.Context(), q.Queue, h, cfg) })
	t.Cleanup(func() { assert.NoError(t, run.Result()) })
}

func awaitIdle(t *testing.T, q handle) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 3*patience)
	defer cancel()
	require.NoError(t, q.WaitIdle(ctx))
}

// requireBookedInOrder checks that the ledger has one row for each of n payments,
// whose ids sort in their groups' order.
func (s *site) requireBookedInOrder(n int) {
	s.t.Helper()
	require.Equal(s.t, n, s.rows("ledger"))
	require.Equal(s.t, n, s.count("SELECT count(DISTINCT id) FROM "+s.table("ledger")))
	require.Zero(s.t, s.count(`SELECT count(*) FROM (SELECT id, grp, lag(id) OVER (PARTITION BY grp ORDER BY n) AS before FROM `+
		s.table("ledger")+`) l WHERE grp <> '' AND before > id`))
}

func TestWorkersOnSeveralHandlesBookEachPaymentOnce(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	book := s.ledger()
	flaky := func(ctx context.Context, tx pgx.Tx, m payq.Message) error {
		err := book(ctx, tx, m)
		switch last := m.ID[len(m.ID)-1]; {
		case m.Redelivered:
		case last == '1':
			return errors.New("declined for now")
		case last == '2':
			panic("a bug")
		case last == '3':
			return worker.Postpone(time.Millisecond)
		}
		return err
	}
	for range 3 {
		q := s.open(Config{})
		work(t, q, q.Transactional(flaky), worker.Config{})
	}
	producer := s.open(Config{})
	for _, group := range []string{"", "g", "h", "i"} {
		producer.MustSubmitBatch(series("p"+group, group, 50)...)
	}
	awaitIdle(t, producer)
	s.requireBookedInOrder(200)
	require.NoError(t, audit(producer.Queue))
}

func TestWorkerSettlesByWhatItsHandlerReturns(t *testing.T) {
	t.Parallel()
	q := newSite(t).open(Config{MaxDeliveries: 2})
	q.MustSubmitBatch(pay("fine"), pay("slow"), pay("failing"), pay("hopeless"))
	work(t, q, func(ctx context.Context, m payq.Message) error {
		switch m.ID {
		case "slow":
			time.Sleep(3 * time.Second)
			return ctx.Err()
		case "failing":
			return errors.New("timeout")
		case "hopeless":
			return worker.Permanent(errors.New("stolen card"))
		}
		return nil
	}, worker.Config{Visibility: 2 * time.Second})
	awaitIdle(t, q)
	want := payq.Stats{Dead: 2, Remembered: 2, Submitted: 4, Delivered: 5, Acked: 2, Nacked: 2, DeadLettered: 2}
	eventually(t, func() bool { return q.MustStats() == want }) // a call is counted just after its commit
}

func TestSlowWorkerAndItsSuccessorBookOnce(t *testing.T) {
	t.Parallel()
	for _, slowEndsFirst := range []bool{true, false} {
		s := newSite(t)
		q, book := s.open(Config{}), s.ledger()
		pausing := func(m payq.Message) (*queuetest.Call, chan struct{}) {
			booked, resume := make(chan struct{}), make(chan struct{})
			handler := q.Transactional(func(ctx context.Context, tx pgx.Tx, m payq.Message) error {
				err := book(ctx, tx, m)
				close(booked)
				<-resume
				return err
			})
			call := start(t, func() error { return handler(t.Context(), m) })
			<-booked
			return call, resume
		}
		m := q.SubmitAndTake(pay("a"))
		slow, resumeSlow := pausing(m)
		q.MustChangeVisibility(m, 0)
		successor, resumeSuccessor := pausing(q.Take("a"))

		if slowEndsFirst {
			close(resumeSlow)
			require.Error(t, slow.Result())
		}
		close(resumeSuccessor)
		require.ErrorIs(t, successor.Result(), worker.ErrSettled)
		if !slowEndsFirst {
			close(resumeSlow)
		}
		require.ErrorIs(t, slow.Result(), payq.ErrStaleReceipt)
		s.requireBookedInOrder(1)
	}
}

func TestSerializationFailureIsAFailedDelivery(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	q, book := s.open(Config{}, setting("default_transaction_isolation", "serializable")), s.ledger()
	q.MustSubmitBatch(pay("a"))
	var reason atomic.Value
	work(t, q, q.Transactional(func(ctx context.Context, tx pgx.Tx, m payq.Message) error {
		err := book(ctx, tx, m)
		if m.Deliveries == 1 { // a change to the payment that the snapshot misses
			return errors.Join(err, q.ChangeVisibility(ctx, m.ID, m.Receipt, long))
		}
		status, lookupErr := q.Lookup(ctx, m.ID)
		reason.Store(status.Reason)
		return errors.Join(err, lookupErr)
	}), worker.Config{})
	awaitIdle(t, q)
	require.Contains(t, reason.Load(), serializationFailure)
	s.requireBookedInOrder(1)
}

func TestWorkThatIsDoneIsCommittedThoughItsContextHasEnded(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	q, book := s.open(Config{}), s.ledger()
	q.MustSubmitBatch(pay("a"))
	ctx, cancel := context.WithCancel(t.Context())
	err := q.Transactional(func(ctx context.Context, tx pgx.Tx, m payq.Message) error {
		defer cancel()
		return book(ctx, tx, m)
	})(ctx, q.Take("a"))
	require.ErrorIs(t, err, worker.ErrSettled)
	s.requireBookedInOrder(1)
}

func TestHandlerCannotCommitWithoutTheAck(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	q, book := s.open(Config{}), s.ledger()
	q.MustSubmitBatch(pay("a"))
	err := q.Transactional(func(ctx context.Context, tx pgx.Tx, m payq.Message) error {
		savepoint := pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error { return book(ctx, tx, m) })
		assert.NoError(t, savepoint)
		return tx.Commit(ctx)
	})(t.Context(), q.Take("a"))
	require.ErrorIs(t, err, payq.ErrInvalid)
	require.Zero(t, s.rows("ledger"), "the next delivery would book it again")
}

func TestDeadConnectionInThePoolCostsNoDelivery(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	q, proxy := s.openThroughProxy(Config{})
	book := s.ledger()
	other := s.open(Config{})
	other.MustSubmitBatch(pay("a"))
	m := other.Take("a")
	q.MustStats()
	require.Positive(t, proxy.Cut())
	require.ErrorIs(t, q.Transactional(book)(t.Context(), m), worker.ErrSettled)
}

func TestHandlersLeaveAConnectionForRenewals(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	pool := newPool(t, s.url, maxConns(3))
	var inside atomic.Int32
	finish := make(chan struct{})
	var queues []handle
	for _, name := range []string{"one", "two"} { // handles on one pool share the limit
		q := s.openOn(pool, Config{Name: name})
		queues = append(queues, q)
		q.MustSubmitBatch(series("p", "", 4)...)
		work(t, q, q.Transactional(func(context.Context, pgx.Tx, payq.Message) error {
			inside.Add(1)
			<-finish
			return nil
		}), worker.Config{Concurrency: 4, Visibility: 2 * time.Second})
	}
	time.Sleep(3 * time.Second)
	assert.EqualValues(t, 2, inside.Load())
	close(finish)
	for _, q := range queues {
		awaitIdle(t, q)
		require.EqualValues(t, 4, q.MustStats().Delivered, "a lease ran out")
	}
}

func TestTransactionalRefusesWhatCannotWork(t *testing.T) {
	t.Parallel()
	s, q := newQueue(t, maxConns(1))
	require.ErrorIs(t, worker.Run(t.Context(), q.Queue, q.Transactional(nil), worker.Config{}), payq.ErrInvalid)
	q.MustSubmitBatch(pay("a"))
	err := q.Transactional(s.ledger())(t.Context(), q.Take("a"))
	require.ErrorIs(t, err, payq.ErrInvalid)
	require.ErrorContains(t, err, "MaxConns")
}

func TestPoolThatCanNeverWorkEndsRunAndUsesNoDelivery(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	q := s.open(Config{MaxDeliveries: 1}, maxConns(1))
	q.MustSubmitBatch(series("p", "", 5)...)
	err := worker.Run(t.Context(), q, q.Transactional(s.ledger()), worker.Config{Logger: slog.New(slog.DiscardHandler)})
	require.ErrorIs(t, err, payq.ErrInvalid)
	require.ErrorContains(t, err, "MaxConns")
	require.Zero(t, q.MustStats().Dead)
}

func TestFunctionThatEndsItsTransactionHasItsPaymentRejected(t *testing.T) {
	directAndPooled(t, func(t *testing.T, s *site) {
		q, book := s.open(Config{PollInterval: moment, MaxDeliveries: 2}), s.ledger()
		declined := errors.New("declined")
		sql := func(statements string, result error) txFunc {
			return func(ctx context.Context, tx pgx.Tx, _ payq.Message) error {
				return cmp.Or(errorOf(tx.Exec(ctx, statements)), result)
			}
		}
		rollback := func(before string, result error) txFunc {
			return func(ctx context.Context, tx pgx.Tx, m payq.Message) error {
				return cmp.Or(sql(before, nil)(ctx, tx, m), tx.Rollback(ctx), result)
			}
		}
		ways := map[string]txFunc{
			"ROLLBACK":                   sql("ROLLBACK", nil),
			"COMMIT":                     sql("COMMIT", nil),
			"ROLLBACK and BEGIN":         sql("ROLLBACK; BEGIN", nil),
			"COMMIT AND CHAIN":           sql("COMMIT AND CHAIN", nil),
			"COMMIT and fail":            sql("COMMIT", declined),
			"COMMIT, BEGIN and postpone": sql("COMMIT; BEGIN", worker.Postpone(0)),
			"Rollback":                   rollback("", nil),
			"COMMIT, Rollback and fail":  rollback("COMMIT; BEGIN", declined),
			"BeginFunc": func(ctx context.Context, tx pgx.Tx, _ payq.Message) error {
				return pgx.BeginFunc(ctx, tx.Conn(), func(pgx.Tx) error { return nil })
			},
			"harmless": rollback("", declined),
		}
		for id := range ways {
			q.MustSubmit(inGroup(id, id))
		}
		work(t, q, q.Transactional(func(ctx context.Context, tx pgx.Tx, m payq.Message) error {
			return cmp.Or(book(ctx, tx, m), ways[m.ID](ctx, tx, m))
		}), worker.Config{})
		awaitIdle(t, q)
		for id := range ways {
			status := q.MustLookup(id)
			require.Equal(t, payq.StateDead, status.State, id)
			if id == "harmless" { // an ordinary failure
				require.Equal(t, []any{2, "declined"}, []any{status.Deliveries, status.Reason})
			} else {
				require.Equal(t, 1, status.Deliveries, id)
				require.Contains(t, status.Reason, "ended its transaction", id)
			}
		}
	})
}

func TestFunctionOwnsItsTransactionOnlyWhileItRuns(t *testing.T) {
	t.Parallel()
	const name, id = `it's \mine`, `'); \' --`
	s, q := newQueue(t, setting("application_name", name), setting("idle_in_transaction_session_timeout", "50s"))
	const show = "SELECT current_setting('application_name'), current_setting('idle_in_transaction_session_timeout')"
	var kept pgx.Tx
	var label, idleTimeout string
	ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
	defer cancel()
	err := q.Transactional(func(ctx context.Context, tx pgx.Tx, _ payq.Message) error {
		kept = tx
		return cmp.Or(errorOf(tx.Exec(ctx, "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")), tx.QueryRow(ctx, show).Scan(&label, &idleTimeout))
	})(ctx, q.SubmitAndTake(pay(id)))
	require.ErrorIs(t, err, worker.ErrSettled)
	require.Equal(t, []string{name + " payq:3602s", "50s"}, []string{label, idleTimeout})
	require.ErrorIs(t, errorOf(kept.Exec(ctx, "SELECT")), pgx.ErrTxClosed)
	require.Zero(t, s.count("SELECT count(*) FROM pg_stat_activity WHERE application_name = $1", label))
}
