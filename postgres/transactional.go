package postgres

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/heartbeat"
	"github.com/payq/payq/internal/spec"
	"github.com/payq/payq/worker"
)

const (
	// overtime is how long a handler's transaction may outlast the handler's Timeout.
	overtime = 2 * time.Second
	// ackLockTimeout bounds one wait of the ack for its group's lock, so that the server
	// never waits long for a client that is gone. It exceeds the default deadlock_timeout.
	ackLockTimeout = 2 * time.Second
	// ackIdleTimeout bounds the server's wait for the ack's next try.
	ackIdleTimeout = 5 * time.Second
	// maxApplicationName leaves room for a label in the 63 bytes of an application_name.
	maxApplicationName = 44
)

var errTransactionEnded = errors.New("the function given to Transactional ended its transaction, so its writes may or may not be committed")

// Transactional returns a handler that begins a transaction at the database's default
// isolation level, calls fn, acks the payment in that transaction, and commits. What fn
// writes through it then happens exactly once for each payment.
//
// If fn fails, or the ack or the commit does, all is rolled back and the handler returns
// that error, so the delivery has failed. Otherwise the handler returns [worker.ErrSettled].
// If the ack can't get its group's lock before the handler's Timeout, the payment is postponed.
//
// fn must neither settle the payment nor end the transaction. Its call of Commit gets
// [payq.ErrInvalid]. If it ends the transaction in another way, such as SQL COMMIT, the
// payment is rejected, because another delivery could repeat its writes. It may call
// Rollback and then return an error. The server ends a transaction that outlasts the Timeout.
//
// Handlers on one pool take turns so as to leave a connection free, and that wait doesn't
// count against their Timeout. A pool of one connection ends [worker.Run] with
// [payq.ErrInvalid]. A nil fn gives a nil handler.
func (q *Queue) Transactional(fn func(context.Context, pgx.Tx, payq.Message) error) worker.Handler {
	if fn == nil {
		return nil
	}
	return func(ctx context.Context, m payq.Message) error {
		if err := q.enter(ctx); err != nil {
			return err
		}
		gate := q.db.pool.gate
		if cap(gate.holders) == 0 {
			return heartbeat.Fatal(spec.Invalid("the pool's MaxConns is 1, and Transactional needs 2 or more"))
		}
		timeout := timeLeft(ctx)
		var tx *handlerTx
		ctx, err := heartbeat.OffClock(ctx, func(ctx context.Context) (err error) {
			if !gate.holders.acquire(ctx.Done()) {
				return ctx.Err()
			}
			if tx, err = q.begin(ctx, timeout); err != nil {
				gate.holders.release()
			}
			return err
		})
		if err != nil {
			return err
		}
		defer gate.holders.release()
		defer func() { tx.close(ctx, err) }() // also if fn panics

		if err = fn(ctx, tx, m); err == nil {
			err = q.ackAndCommit(ctx, tx, &m)
		} else if !tx.rolledBack && tx.wasEnded(ctx) {
			// Not wrapped, so that no instruction in fn's error overrides the rejection.
			err = worker.Permanent(fmt.Errorf("%w; it returned: %s", errTransactionEnded, err.Error()))
		}
		return cmp.Or(err, worker.ErrSettled)
	}
}

// timeLeft returns the time until ctx's deadline, or the longest that the library allows.
func timeLeft(ctx context.Context) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return max(time.Until(deadline), 0)
	}
	return spec.MaxDuration
}

// begin tries again through an outage, so that a dead or silent connection in the pool
// doesn't cost the payment a delivery.
func (q *Queue) begin(ctx context.Context, timeout time.Duration) (tx *handlerTx, err error) {
	err = heartbeat.Persist(ctx, q.cfg.VisibilityTimeout, func(ctx context.Context) error {
		conn, err := q.db.pool.acquire(ctx)
		if err != nil {
			return err
		}
		begun, err := conn.BeginTx(ctx, pgx.TxOptions{BeginQuery: q.beginQuery(conn, timeout+overtime)})
		if err != nil {
			release(ctx, conn, err)
			return translate(ctx, err)
		}
		tx = &handlerTx{Tx: begun, conn: conn}
		return nil
	})
	return tx, err
}

// beginQuery begins a transaction that the server ends after limit, should this process
// freeze. It takes no snapshot, so the function can still set the isolation level.
//
// The idle timeout needs nobody's help, but restarts with each statement and doesn't run
// during one. So the application_name states the limit too, for payq_end_overdue.
func (q *Queue) beginQuery(conn *pgxpool.Conn, limit time.Duration) string {
	name := conn.Conn().PgConn().ParameterStatus("application_name") // the server has made it ASCII
	label := fmt.Sprintf("%.*s payq:%.0fs", maxApplicationName, name, math.Ceil(limit.Seconds()))
	return "BEGIN; SET LOCAL payq.transactional = on; SET LOCAL application_name = " + literal(label) + ";" + q.limitIdleTime(limit)
}

// limitIdleTime returns a statement that never lengthens the server's own limit.
func (q *Queue) limitIdleTime(limit time.Duration) string {
	return setLocal("idle_in_transaction_session_timeout", min(limit.Milliseconds(), cmp.Or(q.db.idleInTransactionTimeout, math.MaxInt64)))
}

// ackAndCommit sends the ack and the COMMIT in one message, so that this process can't
// be cut off between them. A refused ack is an error, which keeps the COMMIT from running.
func (q *Queue) ackAndCommit(ctx context.Context, tx *handlerTx, m *payq.Message) error {
	if err := cmp.Or(q.enter(context.WithoutCancel(ctx)), spec.CheckName("ID", m.ID)); err != nil {
		return err
	}
	conn := tx.conn.Conn().PgConn()
	if tx.rolledBack || conn.TxStatus() == txIdle {
		return worker.Permanent(errTransactionEnded)
	}
	seq, generation, token := receiptColumns(m.Receipt)
	ack := fmt.Sprintf(`SELECT %s.payq_ack_one(%d, %s, %d, %d, E'\\x%x', %d, true); COMMIT`,
		q.db.schema, q.number, literal(m.ID), seq, generation, token, micros(q.cfg.Retention))

	// Only a payment with a group can meet a lock that is held for long. The savepoint
	// keeps the function's work while the ack tries again, and the worker renews the lease.
	savepoint := q.limitIdleTime(ackIdleTimeout) + "; SAVEPOINT payq_ack;"
	for {
		sql := ack
		if m.Group != "" {
			wait := max(min(ackLockTimeout, timeLeft(ctx)), time.Duration(waitShared))
			sql = savepoint + setLocal("lock_timeout", wait.Milliseconds()) + ";" + ack
			savepoint = "ROLLBACK TO payq_ack;"
		}
		// The work is done by now, and a renewal that meets this very ack ends ctx.
		var advanced bool
		err := withTimeout(context.WithoutCancel(ctx), max(backgroundTimeout, q.cfg.VisibilityTimeout), func(ctx context.Context) error {
			results, err := conn.Exec(ctx, sql).ReadAll()
			if err = commitOutcome(ctx, err); err != nil {
				return translateInTx(ctx, fmt.Errorf("ack and commit: %w", err))
			}
			advanced = string(results[len(results)-2].Rows[0][0]) == "t"
			return nil
		})
		switch code := sqlState(err); {
		case err == nil:
			q.counters.acked.Add(1)
			if advanced {
				q.announcer.changed()
			}
			return nil
		case code == payqStaleReceipt:
			return q.stale(m.ID)
		case code == payqOtherTransaction:
			return worker.Permanent(errTransactionEnded)
		case code != lockNotAvailable && code != deadlockDetected, conn.TxStatus() != txFailed:
			return err
		case code == deadlockDetected || m.Group == "" || ctx.Err() != nil:
			return worker.Postpone(0) // the lock is another transaction's doing, and not the payment's
		}
	}
}

// A handlerTx is the transaction that Transactional gives its function.
type handlerTx struct {
	pgx.Tx
	conn       *pgxpool.Conn
	rolledBack bool // by Rollback, with nothing committed before
}

// Commit refuses, since without the ack the writes would happen again with the next delivery.
func (*handlerTx) Commit(context.Context) error {
	return spec.Invalid("Transactional commits the transaction, and its function must not")
}

// Rollback notes that the function's writes are certainly gone, so that a retry is safe.
func (tx *handlerTx) Rollback(ctx context.Context) error {
	if tx.conn != nil && !tx.rolledBack {
		tx.rolledBack = !tx.wasEnded(ctx)
	}
	return tx.Tx.Rollback(ctx)
}

// wasEnded reports whether the connection is known to have left the transaction that begin started.
func (tx *handlerTx) wasEnded(ctx context.Context) bool {
	conn := tx.conn.Conn().PgConn()
	if conn.IsClosed() || conn.TxStatus() != txOpen {
		return !conn.IsClosed() && conn.TxStatus() == txIdle
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), rollbackTimeout)
	defer cancel()
	results, err := conn.Exec(ctx, "SHOW payq.transactional").ReadAll()
	return err == nil && string(results[0].Rows[0][0]) != "on"
}

// close rolls back whatever is uncommitted, and gives the connection back.
func (tx *handlerTx) close(ctx context.Context, err error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), rollbackTimeout)
	defer cancel()
	rollBack(ctx, tx.conn.Conn())
	release(ctx, tx.conn, err)
	// pgx didn't see the transaction end, and a function that kept it must not reach the connection's next user.
	tx.Tx, tx.conn = closedTx, nil
}

// closedTx answers every call with [pgx.ErrTxClosed].
var closedTx = func() pgx.Tx {
	var batch pgx.Batch
	batch.BeginTx(pgx.TxOptions{})
	return pgx.FailedBatchResults(&batch, pgx.ErrTxClosed).Tx()
}()
