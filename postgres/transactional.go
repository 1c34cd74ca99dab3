package postgres

import (
	"cmp"
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/heartbeat"
	"github.com/payq/payq/internal/spec"
	"github.com/payq/payq/worker"
)

// Transactional returns a handler that begins a transaction at the database's default
// isolation level, calls fn, acks the payment in that transaction, and commits. What fn
// writes through it then happens exactly once for each payment.
//
// fn must neither end the transaction nor settle the payment: its call of Commit gets
// [payq.ErrInvalid]. If it fails, or the ack or the commit does, all is rolled back and
// the handler returns that error, so the delivery has failed. Otherwise the handler
// returns [worker.ErrSettled].
//
// Handlers on one pool wait their turn so as to leave a connection free for renewals.
// With a pool of one connection they fail with [payq.ErrInvalid]. A nil fn gives a nil handler.
func (q *Queue) Transactional(fn func(context.Context, pgx.Tx, payq.Message) error) worker.Handler {
	if fn == nil {
		return nil
	}
	return func(ctx context.Context, m payq.Message) error {
		if err := q.enter(ctx); err != nil {
			return err
		}
		if err := q.db.gate.admitHandler(ctx); err != nil {
			return err
		}
		defer q.db.gate.holders.release()

		conn, tx, err := q.begin(ctx)
		if err != nil {
			return err
		}
		defer func() { // also if fn panics
			cleanup, cancel := context.WithTimeout(context.WithoutCancel(ctx), rollbackTimeout)
			defer cancel()
			_ = tx.Rollback(cleanup) // a failure closes the connection, which does as well
			release(cleanup, conn, err)
		}()
		if err = fn(ctx, handlerTx{tx}, m); err == nil {
			err = q.commit(ctx, tx, &m)
		}
		return cmp.Or(err, worker.ErrSettled)
	}
}

// A handlerTx can't be committed, since without the ack its writes would happen again
// with the next delivery.
type handlerTx struct{ pgx.Tx }

func (handlerTx) Commit(context.Context) error {
	return spec.Invalid("Transactional commits the transaction, and its function must not")
}

// begin tries again through an outage, so that a dead connection in the pool doesn't
// cost the payment a delivery.
func (q *Queue) begin(ctx context.Context) (conn *pgxpool.Conn, tx pgx.Tx, err error) {
	try := func() (err error) {
		if conn, err = q.db.pool.Acquire(ctx); err == nil {
			if tx, err = conn.Begin(ctx); err != nil {
				conn.Release()
			}
		}
		return translate(ctx, err)
	}
	err = heartbeat.Retry(ctx, try(), try)
	return conn, tx, err
}

// commit outlasts ctx. The work is done by now, and a renewal that meets this very
// ack ends the handler's context.
func (q *Queue) commit(ctx context.Context, tx pgx.Tx, m *payq.Message) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), max(backgroundTimeout, q.cfg.VisibilityTimeout))
	defer cancel()
	if err := q.enter(ctx); err != nil {
		return err
	}
	xid, err := q.ackTx(ctx, tx, m.ID, m.Receipt)
	if err != nil {
		return err
	}
	if err := commitOutcome(ctx, tx.Commit(ctx)); err != nil {
		return translateInTx(ctx, fmt.Errorf("commit: %w", err))
	}
	q.counters.acked.Add(1)
	if xid.Valid {
		q.announcer.changed()
	}
	return nil
}
