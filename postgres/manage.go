package postgres

import (
	"cmp"
	"context"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/spec"
)

// Redrive makes a dead payment ready, with no deliveries counted. A payment in any
// other state gets [payq.ErrWrongState], and an unknown id [payq.ErrNotFound].
func (q *Queue) Redrive(ctx context.Context, id string) error {
	if err := q.enter(ctx); err != nil {
		return err
	}
	found, err := q.status(ctx, "payq_redrive", id)
	if err != nil {
		return err
	}
	if found.State != payq.StateDead {
		return spec.WrongState("redrive", id, found.State)
	}
	q.announcer.changed()
	return nil
}

// Cancel finishes a payment, keeps its id used, and returns its status just before.
// A payment that is in flight or finished gets [payq.ErrWrongState], and an unknown
// id [payq.ErrNotFound].
func (q *Queue) Cancel(ctx context.Context, id string) (payq.Status, error) {
	if err := q.enter(ctx); err != nil {
		return payq.Status{}, err
	}
	found, err := q.status(ctx, "payq_cancel", id, micros(q.cfg.Retention))
	switch {
	case err != nil:
		return payq.Status{}, err
	case found.State == payq.StateInFlight || !isUnfinished(found.State):
		return payq.Status{}, spec.WrongState("cancel", id, found.State)
	case found.Group != "" && found.State != payq.StateBlocked:
		q.announcer.changed()
	}
	return found, nil
}

// CancelGroup cancels all of a group's unfinished payments in one transaction, and
// returns their number. With the head in flight it cancels none, and returns
// [payq.ErrWrongState].
func (q *Queue) CancelGroup(ctx context.Context, group string) (int, error) {
	if err := cmp.Or(q.enter(ctx), spec.CheckName("Group", group)); err != nil {
		return 0, err
	}
	var canceled int
	var inFlight string // the head's id
	err := q.queryAfterExpiry(ctx, func() (_ seqRange, lapsed bool, err error) {
		var head int64
		inFlight = ""
		args := []any{q.number, group, micros(q.cfg.Retention)}
		err = q.db.run(ctx, call{"payq_cancel_group", args, into(&canceled, &head, &inFlight, &lapsed)})
		return only(head), lapsed, err
	})
	switch {
	case err != nil:
		return 0, err
	case inFlight != "":
		return 0, spec.WrongState("cancel its group", inFlight, payq.StateInFlight)
	}
	return canceled, nil
}
