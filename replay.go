package payq

import (
	"fmt"
	"math"

	"github.com/payq/payq/internal/idset"
	"github.com/payq/payq/internal/record"
)

// generationGap lifts a reopened queue's generations above those of deliveries
// that a power cut took from the journal. Each of those needed a payment that was
// ready in a synced record, and no queue holds this many.
const generationGap = 1 << 32

// A replay applies records to a queue that nobody else can reach yet, and so takes
// no locks. Open then resumes that queue, and a compaction takes a snapshot of it.
type replay struct {
	q          *Queue
	now        instant
	applied    uint64 // records so far; a ready entry's readyPosition is this count when it became ready
	crashedAt  uint64 // the count at the latest crash
	generation uint64 // the highest recorded
	liveBytes  int64
}

func newReplay(q *Queue) *replay { return &replay{q: q, now: q.clock.Now()} }

// Apply applies the next record, or says why it can't follow the earlier ones.
func (r *replay) Apply(version int, data []byte) error {
	var rec record.Record
	if err := rec.Decode(version, data); err != nil {
		return err
	}
	r.applied++
	r.generation = max(r.generation, rec.Generation)
	switch rec.Kind {
	case record.Open:
		if rec.AfterCrash {
			r.crashedAt = r.applied
		}
		return nil
	case record.Submit:
		return r.submit(&rec)
	case record.CancelGroup:
		return r.cancelGroup(&rec)
	case record.Remember:
		return r.remember(&rec)
	default:
		return r.updateOrFinish(&rec)
	}
}

func (r *replay) submit(rec *record.Record) error {
	p := Payment{
		ID: rec.ID, Amount: rec.Amount, Currency: rec.Currency, Group: rec.Group,
		Priority: Priority(rec.Priority), Delay: rec.Delay, Body: rec.Body, Headers: rec.Headers.Map(),
	}
	var sub submission
	if err := r.q.prepare(&sub, &p); err != nil {
		return fmt.Errorf("%w: %s", record.ErrMalformed, err.Error()) // not wrapped, or it would match ErrInvalid
	}
	if err := r.vacate(sub.shard, sub.hash, p.ID); err != nil {
		return err
	}
	e := sub.shard.insert(&sub, &p, instant(rec.SubmittedAt))
	r.liveBytes += unfinishedBytes(e)
	return r.restoreState(sub.shard, e, &rec.MutableState)
}

// vacate makes way for an id by dropping its earlier use, which the queue had
// forgotten when it accepted the id again. The search ignores forget times, so
// that the uses of one id don't pile up in the index.
func (r *replay) vacate(s *shard, hash idset.Hash, id string) error {
	ref := s.ids.Find(hash, id, math.MinInt64)
	if _, unfinished := ref.Slot(); unfinished {
		return fmt.Errorf("payment %q is accepted twice", id)
	}
	if ref != 0 {
		s.ids.Drop(ref)
		r.liveBytes -= finishedBytes(1, len(id))
	}
	return nil
}

// restoreState is enterState for a recorded state.
func (r *replay) restoreState(s *shard, e *entry, m *record.MutableState) error {
	state := State(m.State)
	blocked := state == StateBlocked
	if blocked && e.member == nil || !blocked && e.member != nil && !e.member.isHead() {
		return fmt.Errorf("payment %q can't be %s at its place in its group", e.id, state)
	}
	e.deliveries, e.delivered, e.lastAttempt = m.Deliveries, m.Delivered, m.LastAttempt
	r.liveBytes += int64(len(m.Reason) - len(e.reason()))
	s.setReason(e, m.Reason)
	if state == StateInFlight {
		e.setGeneration(m.Generation)
	} else {
		e.setReadyPosition(r.applied)
	}
	at := instant(m.At)
	if state == StateReady {
		at = min(at, r.now) // under an earlier clock, its wait counts from the restart
	}
	s.enterState(e, state, at)
	s.newlyReady = 0 // nobody waits yet
	return nil
}

func (r *replay) updateOrFinish(rec *record.Record) error {
	s := r.q.shardOf(rec.ID)
	e, _ := s.find(rec.ID, r.now)
	if e == nil {
		return fmt.Errorf("the record changes %q, which is no unfinished payment", rec.ID)
	}
	if rec.Kind == record.Finish {
		r.remove(s, e, State(rec.State), instant(rec.ForgetAt))
		return nil
	}
	s.leaveState(e)
	return r.restoreState(s, e, &rec.MutableState)
}

func (r *replay) remove(s *shard, e *entry, state State, forgetAt instant) (newHead *member) {
	r.liveBytes += finishingBytes(e)
	return s.remove(e, state, forgetAt)
}

func (r *replay) cancelGroup(rec *record.Record) error {
	m := r.q.headOf(rec.Group)
	if m == nil {
		return fmt.Errorf("the record cancels group %q, which has no payments", rec.Group)
	}
	for m != nil {
		m = r.remove(m.shard, m.shard.slab.at(m.slot), StateCanceled, instant(rec.ForgetAt))
	}
	return nil
}

func (r *replay) remember(rec *record.Record) error {
	s, hash := r.q.shardOf(rec.ID), r.q.hasher.Hash(rec.ID)
	if err := r.vacate(s, hash, rec.ID); err != nil {
		return err
	}
	s.ids.AddFinished(hash, rec.ID, idset.Finished{State: rec.State, ForgetAt: rec.ForgetAt, Fingerprint: rec.Fingerprint})
	s.scheduleForgetting(instant(rec.ForgetAt))
	r.liveBytes += finishedBytes(1, len(rec.ID))
	return nil
}

// markPossiblyDelivered marks the payments that were ready at a crash as possibly
// delivered: their deliveries may not have reached the disk. A payment stops
// being ready only by a delivery or a cancel, so once at the end is enough.
func (r *replay) markPossiblyDelivered() {
	for _, s := range r.q.shards {
		s.ready.each(&s.slab, func(e *entry) {
			e.delivered = e.delivered || e.readyPosition() <= r.crashedAt
			e.setReadyPosition(0)
		})
	}
}

// resume makes a replayed queue ready for calls, once it has its journal. Every change
// that it makes is recorded, so that the next replay doesn't have to decide it again.
func (r *replay) resume(clean bool) {
	q := r.q
	if !clean {
		r.crashedAt = r.applied
	}
	r.markPossiblyDelivered()
	first := q.shards[0]
	generation := max(first.generation, r.generation+generationGap)
	first.appendChange(record.AppendOpen(nil, !clean, generation), 0)
	q.durable.log.AddLive(r.liveBytes) // first, since no compaction starts before it

	unfinished := 0
	for _, s := range q.shards {
		s.generation = generation
		s.endLeases()
		unfinished += s.slab.used
	}
	q.unfinished.Store(int64(unfinished))
	for _, head := range q.blockedHeads() {
		head.promote()
	}
	for _, s := range q.shards {
		s.counters = counters{}
	}
}

// endLeases locks the shard, and ends its restored leases as expired, now. Their
// recorded deadlines only give the order, since renewals aren't recorded.
func (s *shard) endLeases() {
	s.mu.Lock()
	leases := sortedTimers(s.leases[:]...)
	now := s.now()
	for _, t := range leases {
		s.leaveState(t.entry)
		s.enterState(t.entry, StateInFlight, now)
	}
	s.fireDueTimers()
	s.unlock()
}

// blockedHeads returns the groups' heads that are still blocked, because a crash came
// between the record that finished their predecessor and the one that unblocks them.
func (q *Queue) blockedHeads() (heads []*member) {
	for _, g := range q.stripes {
		for head := range g.heads {
			if head.shard.slab.at(head.slot).state == StateBlocked {
				heads = append(heads, head)
			}
		}
	}
	return heads
}
