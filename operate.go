package payq

import (
	"context"

	"github.com/payq/payq/internal/spec"
)

// Redrive makes a dead payment ready, with its Deliveries at zero and still at
// the head of its group. Any other state gets [ErrWrongState], and an unknown id
// [ErrNotFound].
func (q *Queue) Redrive(ctx context.Context, id string) error {
	c := change{id: id, verb: "redrive", allowed: []State{StateDead}}
	return q.change(ctx, spec.CheckName("ID", id), c, func(s *shard, e *entry, now instant) {
		e.deliveries = 0
		s.requeue(e, now, now)
	})
}

// Cancel finishes a payment without paying it, and returns its status just
// before. The id stays used. If Delivered is true there, a consumer may have
// paid it all the same.
//
// A payment that is in flight or finished gets [ErrWrongState], and an unknown
// id [ErrNotFound]. The next of its group becomes the head; to stop that, use
// [Queue.CancelGroup].
func (q *Queue) Cancel(ctx context.Context, id string) (Status, error) {
	var status Status
	c := change{id: id, verb: "cancel", allowed: []State{StateReady, StateDelayed, StateBlocked, StateDead}, finishAs: StateCanceled}
	err := q.change(ctx, spec.CheckName("ID", id), c, func(s *shard, e *entry, now instant) { status = s.status(e, now) })
	if err != nil {
		return Status{}, err
	}
	return status, nil
}

// CancelGroup cancels all of a group's unfinished payments, lets none of them out
// in between, and returns their number, which is 0 for an unknown group. With the
// head in flight it cancels none, and returns [ErrWrongState].
func (q *Queue) CancelGroup(ctx context.Context, group string) (int, error) {
	var canceled int
	err := q.call(ctx, spec.CheckName("Group", group), func() (err error) {
		canceled, err = q.cancelGroup(group)
		return err
	})
	if err != nil {
		return 0, err
	}
	return canceled, nil
}

// cancelGroup holds the stripe throughout and promotes no new head, so the payments
// stay blocked until it is their turn to be canceled.
func (q *Queue) cancelGroup(group string) (canceled int, err error) {
	g := q.stripeOf(group)
	g.mu.Lock()
	defer g.mu.Unlock()
	var forgetAt instant
	for m := q.headOf(group); m != nil; canceled++ {
		s := m.shard
		now := s.lockAndFireTimers()
		e := s.slab.at(m.slot)
		if canceled == 0 { // the head decides for the whole group
			if err = q.stoppedErr(); err == nil && e.state == StateInFlight {
				err = spec.WrongState("cancel its group", e.id, e.state)
			}
			if err != nil {
				s.unlock()
				return 0, err
			}
			forgetAt = q.forgetTime(now)
			s.logCancelGroup(group, forgetAt)
		}
		s.logRemoved(e)
		m = s.remove(e, StateCanceled, forgetAt)
		s.unlock()
	}
	return canceled, nil
}
