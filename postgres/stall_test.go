package postgres

import (
	"bytes"
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/pgtest"
	"github.com/payq/payq/worker"
)

// shortLease is short enough to wait for, and long enough to renew on a busy machine.
const shortLease = 3 * time.Second

// directAndPooled runs a test on a server with default settings, and again behind PgBouncer.
func directAndPooled(t *testing.T, test func(*testing.T, *site)) {
	t.Parallel()
	server := pgtest.New(t, nil)
	pooled, err := server.StartPgBouncer(nil)
	pgtest.Check(t, err)
	for name, url := range map[string]string{"direct": server.URL(), "behind PgBouncer": pooled} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSiteAt(t, server.URL())
			s.url = url // s.admin stays direct
			test(t, s)
		})
	}
}

// sent matches a client's message that contains text.
func sent(text string) func(pgtest.Message) bool {
	return func(m pgtest.Message) bool {
		return m.Direction == pgtest.ToServer && bytes.Contains(m.Data, []byte(text))
	}
}

func await(t *testing.T, event <-chan struct{}) {
	t.Helper()
	select {
	case <-event:
	case <-time.After(patience):
		require.FailNow(t, "the event never came")
	}
}

// largePayments are together more than the buffers between a server and a client hold.
func largePayments() []payq.Payment {
	ps := series("large", "", 24)
	for i := range ps {
		ps[i].Body = strings.Repeat("x", 1<<20)
	}
	return ps
}

func TestConsumerThatStopsReadingDelaysOnlyItsOwnPaymentsAndOnlyForALease(t *testing.T) {
	directAndPooled(t, func(t *testing.T, s *site) {
		q := s.open(Config{PollInterval: moment})
		frozen, proxy := s.openThroughProxy(Config{VisibilityTimeout: shortLease})
		defer proxy.Close()
		large := largePayments()
		q.MustSubmitBatch(large...)
		stalled := proxy.StallWhen(func(m pgtest.Message) bool { return m.Direction == pgtest.ToClient && m.Type == 'D' })
		start(t, func() error { return errorOf(frozen.ReceiveBatch(t.Context(), make([]payq.Message, len(large)))) })
		await(t, stalled)
		proxy.Isolate()

		q.MustSubmit(inGroup("g", "lapsed"))
		q.Take("lapsed", payq.FromGroup("g"), payq.WithVisibility(time.Microsecond))
		q.RequireState(payq.StateReady, "lapsed")
		q.MustAck(q.Take("lapsed", payq.FromGroup("g")))
		eventually(t, func() bool { return q.MustStats().Ready == len(large) })
		require.Len(t, q.Drain(), len(large))
	})
}

// A client of schema version 5 receives with a plain SELECT, and can stall with its locks held.
func TestStalledReceiveOfAnOlderClientBlocksNoOtherCall(t *testing.T) {
	t.Parallel()
	s, q := newQueue(t)
	q.MustSubmit(pay("held"), pay("lapsed"))
	_, err := s.begin(pgx.ReadCommitted).Exec(t.Context(), "SELECT "+s.table("payq_take")+"($1, 1, '', 1000000, '', 0, 'token', NULL)", q.number)
	require.NoError(t, err)
	q.Take("lapsed", payq.WithVisibility(time.Microsecond))
	require.NoError(t, start(t, func() error { return errorOf(q.Stats(t.Context())) }).Result())
	require.EqualValues(t, 1, q.MustStats().Expired)
	q.Take("lapsed")
}

func TestCallThatIsCutOffBeforeItsCommitHoldsNoLock(t *testing.T) {
	directAndPooled(t, func(t *testing.T, s *site) {
		q := s.open(Config{})
		frozen, proxy := s.openThroughProxy(Config{})
		defer proxy.Close()
		stalled := proxy.StallWhen(sent(".payq_submit_v6\x00")) // the COMMIT, which names its function
		start(t, func() error { return frozen.SubmitBatch(t.Context(), []payq.Payment{inGroup("g", "g1")}) })
		await(t, stalled)
		proxy.Isolate()
		require.NoError(t, start(t, func() error { return q.Submit(t.Context(), inGroup("g", "g1")) }).Result())
	})
}

func TestSuccessorTakesOverFromATransactionalWorkerThatIsCutOff(t *testing.T) {
	directAndPooled(t, func(t *testing.T, shared *site) {
		for name, cut := range map[string]func(pgtest.Message) bool{
			"at its ack": sent("payq_ack_one"),
			"at the answer to its ack": func(m pgtest.Message) bool {
				return m.Direction == pgtest.ToClient && bytes.Contains(m.Data, []byte("payq_ack_one"))
			},
			// No timeout of the server's runs between a statement and its Sync message.
			"inside a statement": afterSeeing(sent("INSERT INTO"), func(m pgtest.Message) bool { return m.Direction == pgtest.ToServer && m.Type == 'S' }),
		} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				s := newSiteAt(t, shared.admin.Config().ConnString())
				s.url = shared.url
				book := s.ledger()
				s.exec("ALTER TABLE " + s.table("ledger") + " ADD UNIQUE (id)") // so that the successor meets the function's lock
				cfg := Config{VisibilityTimeout: shortLease, PollInterval: moment}
				q := s.open(cfg)
				frozen, proxy := s.openThroughProxy(cfg)
				defer proxy.Close()
				q.MustSubmit(inGroup("g", "g1"))
				m := frozen.Take("g1")
				stalled := proxy.StallWhen(cut)
				ctx, cancel := context.WithTimeout(t.Context(), shortLease)
				defer cancel()
				start(t, func() error { return frozen.Transactional(book)(ctx, m) })
				await(t, stalled)
				proxy.Isolate()

				require.NoError(t, start(t, func() error { return q.Submit(t.Context(), inGroup("g", "g2")) }).Result())
				work(t, q, q.Transactional(book), worker.Config{})
				awaitIdle(t, q)
				s.requireBookedInOrder(2)
			})
		}
	})
}

// afterSeeing matches what then does, once a message has matched first.
func afterSeeing(first, then func(pgtest.Message) bool) func(pgtest.Message) bool {
	seen := false
	return func(m pgtest.Message) bool {
		seen = seen || first(m)
		return seen && then(m)
	}
}

func TestServerAloneEndsAnIdleTransactionAfterTheTimeout(t *testing.T) {
	t.Parallel()
	s, q := newQueue(t)
	m := q.SubmitAndTake(pay("a"))
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	err := q.Transactional(func(_ context.Context, tx pgx.Tx, _ payq.Message) error {
		require.NoError(t, q.Close()) // so that no handle calls payq_end_overdue
		eventually(t, func() bool {
			return s.count("SELECT count(*) FROM pg_stat_activity WHERE pid = $1", tx.Conn().PgConn().PID()) == 0
		})
		return nil
	})(ctx, m)
	require.ErrorIs(t, err, payq.ErrClosed)
}

func TestSilentConnectionsCostNoLease(t *testing.T) {
	directAndPooled(t, func(t *testing.T, s *site) {
		book := s.ledger()
		for _, silence := range []string{"payq_settle", "payq_ack", "payq.transactional", "every connection"} {
			t.Run(silence, func(t *testing.T) {
				t.Parallel()
				s := *s
				s.t = t
				q, proxy := s.openThroughProxy(Config{Name: silence, VisibilityTimeout: shortLease, PollInterval: moment, MaxDeliveries: 1})
				t.Cleanup(func() { proxy.Cut() })
				q.MustSubmit(pay(silence))
				openEveryConnection(t, q.db.pool.Pool)
				stalled := proxy.StallWhen(sent(silence))
				handler := func(ctx context.Context, _ payq.Message) error {
					if silence == "every connection" {
						time.Sleep(shortLease / 4) // so that the pool doesn't ping them before the renewal
						openEveryConnection(t, q.db.pool.Pool)
						proxy.Stall()
					}
					time.Sleep(shortLease + time.Second)
					return ctx.Err()
				}
				if silence == "payq.transactional" {
					handler = q.Transactional(book)
				}
				work(t, q, handler, worker.Config{Concurrency: 1})
				if silence != "every connection" {
					await(t, stalled)
				}
				observer := s.open(Config{Name: silence})
				awaitIdle(t, observer)
				observer.RequireState(payq.StateCompleted, silence)
				proxy.Cut()
			})
		}
	})
}

func openEveryConnection(t *testing.T, pool *pgxpool.Pool) {
	for range pool.Stat().MaxConns() {
		conn, err := pool.Acquire(t.Context())
		require.NoError(t, err)
		defer conn.Release()
	}
}

func TestAckThatWaitsForSeveralLeasesStillCompletes(t *testing.T) {
	directAndPooled(t, func(t *testing.T, s *site) {
		book := s.ledger()
		cfg := Config{VisibilityTimeout: shortLease, PollInterval: moment, MaxDeliveries: 1}
		q, runs := s.open(cfg), new(atomic.Int32)
		q.MustSubmit(inGroup("g", "g1"), inGroup("h", "h1"))
		tx := s.submitUncommitted(pgx.ReadCommitted, q, inGroup("g", "g2"))
		require.NoError(t, q.SubmitTx(t.Context(), tx, inGroup("h", "h2")))
		transactional := q.Transactional(book)
		work(t, q, func(ctx context.Context, m payq.Message) error {
			runs.Add(1)
			if m.Group == "h" {
				return transactional(ctx, m)
			}
			return nil
		}, worker.Config{})
		time.Sleep(5 * shortLease / 2)
		q.RequireState(payq.StateInFlight, "g1", "h1")
		require.NoError(t, tx.Commit(t.Context()))
		awaitIdle(t, q)
		q.RequireState(payq.StateCompleted, "g1", "g2", "h1", "h2")
		require.EqualValues(t, 4, runs.Load())
		s.requireBookedInOrder(2)
	})
}

func TestAckThatWaitsPastTheTimeoutUsesNoDelivery(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	q, book := s.open(Config{MaxDeliveries: 1}), s.ledger()
	q.MustSubmit(inGroup("g", "g1"))
	tx := s.submitUncommitted(pgx.ReadCommitted, q, inGroup("g", "g2"))
	work(t, q, q.Transactional(book), worker.Config{Timeout: time.Second})
	eventually(t, func() bool {
		stats := q.MustStats()
		require.Zero(t, stats.Dead)
		return stats.Delivered > 1
	})
	require.NoError(t, tx.Commit(t.Context()))
	awaitIdle(t, q)
	s.requireBookedInOrder(2)
}

func TestWaitForAConnectionDoesNotCountAgainstTheTimeout(t *testing.T) {
	t.Parallel()
	const payments = 16
	s := newSite(t)
	q, book := s.open(Config{MaxDeliveries: 1}, maxConns(3)), s.ledger()
	q.MustSubmitBatch(series("p", "", payments)...)
	work(t, q, q.Transactional(func(ctx context.Context, tx pgx.Tx, m payq.Message) error {
		time.Sleep(500 * time.Millisecond)
		return errors.Join(book(ctx, tx, m), ctx.Err())
	}), worker.Config{Timeout: 2 * time.Second})
	awaitIdle(t, q)
	s.requireBookedInOrder(payments)
	require.EqualValues(t, payments, q.MustStats().Delivered)
}

func TestLeasesAreKeptWhileHandlersFillThePool(t *testing.T) {
	directAndPooled(t, func(t *testing.T, s *site) {
		pool := newPool(t, s.url, maxConns(2))
		q := s.openOn(pool, Config{VisibilityTimeout: shortLease, PollInterval: moment, MaxDeliveries: 1})
		q.MustSubmit(pay("a"), pay("b"), pay("c"))
		var started atomic.Int32
		work(t, q, func(ctx context.Context, m payq.Message) error {
			for started.Add(1); started.Load() < 3; {
				time.Sleep(time.Millisecond)
			}
			if m.ID == "c" { // its ack finds the pool full
				time.Sleep(moment)
				return nil
			}
			return errorOf(pool.Exec(ctx, "SELECT pg_sleep(4)"))
		}, worker.Config{Concurrency: 3})
		observer := s.open(Config{})
		awaitIdle(t, observer)
		observer.RequireState(payq.StateCompleted, "a", "b", "c")
	})
}
