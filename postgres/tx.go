package postgres

import (
	"cmp"
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/spec"
)

// SubmitTx is Submit inside the caller's transaction, on the queue's database: the
// payment is accepted if and only if tx commits. A refusal leaves tx usable. An error
// from the server, such as a serialization failure, is passed on for [errors.As].
//
// It locks the payment's id and group until tx ends, so call it late. Transactions
// that submit to several groups avoid deadlocks by doing so in order of name.
func (q *Queue) SubmitTx(ctx context.Context, tx pgx.Tx, p payq.Payment) error {
	items := []submission{newSubmission(p)}
	if err := cmp.Or(q.enter(ctx), checkTx(tx), items[0].invalid); err != nil {
		return err
	}
	err := q.submit(ctx, q.db.within(tx), q.announcer.watch, items, nil)
	return cmp.Or(err, items[0].answer)
}

// AckTx is Ack inside the caller's transaction: the payment is completed if and only
// if tx commits. After a nil result nobody else can get the payment until tx ends, past
// the lease's deadline too, so what is committed with it happens exactly once.
//
// After [payq.ErrStaleReceipt] tx is usable, but roll it back: the work is another's.
// Locks and the server's errors are as for [Queue.SubmitTx].
func (q *Queue) AckTx(ctx context.Context, tx pgx.Tx, id string, r payq.Receipt) error {
	if err := cmp.Or(q.enter(ctx), checkTx(tx), spec.CheckName("ID", id)); err != nil {
		return err
	}
	var acked bool
	var xid pgtype.Int8 // the transaction's id, if the payment's group has a new head
	seq, generation, token := receiptColumns(r)
	args := []any{q.number, id, seq, generation, token, micros(q.cfg.Retention)}
	if err := q.db.within(tx)(ctx, call{"payq_ack_tx", args, into(&acked, &xid)}); err != nil {
		return err
	}
	if !acked {
		return q.stale(id)
	}
	q.counters.acked.Add(1)
	if xid.Valid {
		q.announcer.watch(xid.Int64)
	}
	return nil
}

func checkTx(tx pgx.Tx) error {
	if tx == nil {
		return spec.Invalid("the transaction is nil")
	}
	return nil
}
