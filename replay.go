package payq

import (
	"cmp"
	"fmt"
	"math"

	"github.com/payq/payq/internal/idset"
	"github.com/payq/payq/internal/spec"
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
func (r *replay) Apply(record []byte) error {
	r.applied++
	d := &decoder{rest: record}
	switch kind := d.byte(); kind {
	case recordOpen:
		return r.open(d)
	case recordSubmit:
		return r.submit(d)
	case recordUpdate:
		return r.update(d)
	case recordFinish:
		return r.finish(d)
	case recordCancelGroup:
		return r.cancelGroup(d)
	case recordRemember:
		return r.remember(d)
	default:
		return fmt.Errorf("the record is of unknown kind %d", kind)
	}
}

func (r *replay) open(d *decoder) error {
	afterCrash := d.byte()
	if d.require(afterCrash <= 1); afterCrash == 1 {
		r.crashedAt = r.applied
	}
	r.generation = max(r.generation, d.generation())
	return d.end()
}

func (r *replay) submit(d *decoder) error {
	var (
		p   Payment
		sub submission
	)
	d.payment(&p)
	submittedAt, st := instant(d.word()), d.standing()
	if err := d.end(); err != nil {
		return err
	}
	if err := r.q.prepare(&sub, &p); err != nil {
		return fmt.Errorf("%w: %s", errMalformed, err.Error()) // not wrapped: the caller's argument was fine
	}
	if err := r.vacate(sub.shard, sub.hash, p.ID); err != nil {
		return err
	}
	e := sub.shard.insert(&sub, &p, submittedAt)
	r.liveBytes += unfinishedBytes(e)
	return r.attach(sub.shard, e, st)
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

func (r *replay) attach(s *shard, e *entry, st standing) error {
	blocked := st.state == StateBlocked
	if blocked && e.member == nil || !blocked && e.member != nil && !e.member.isHead {
		return fmt.Errorf("payment %q can't be %s at its place in its group", e.id, st.state)
	}
	e.deliveries, e.delivered, e.lastAttempt = st.deliveries, st.flags&flagDelivered != 0, st.flags&flagFinal != 0
	if string(st.reason) != e.reason() {
		r.liveBytes += int64(len(st.reason) - len(e.reason()))
		s.setReason(e, string(st.reason))
	}
	if st.state == StateInFlight {
		e.setGeneration(st.generation)
		r.generation = max(r.generation, st.generation)
	} else {
		e.setReadyPosition(r.applied)
	}
	s.enterState(e, st.state, st.at)
	s.newlyReady = 0 // nobody waits yet
	return nil
}

// unfinished finds the payment that a fully read record is about.
func (r *replay) unfinished(d *decoder, id string) (*shard, *entry, error) {
	if err := d.end(); err != nil {
		return nil, nil, err
	}
	s := r.q.shardOf(id)
	e, _ := s.find(id, r.now)
	if e == nil {
		return nil, nil, fmt.Errorf("the record changes %q, which is no unfinished payment", id)
	}
	return s, e, nil
}

func (r *replay) update(d *decoder) error {
	id, st := string(d.text()), d.standing()
	s, e, err := r.unfinished(d, id)
	if err != nil {
		return err
	}
	s.leaveState(e)
	return r.attach(s, e, st)
}

func (r *replay) finish(d *decoder) error {
	id, state, forgetAt := string(d.text()), d.finishedState(), instant(d.word())
	s, e, err := r.unfinished(d, id)
	if err == nil {
		r.remove(s, e, state, forgetAt)
	}
	return err
}

func (r *replay) remove(s *shard, e *entry, state State, forgetAt instant) (newHead *member) {
	r.liveBytes += finishingBytes(e)
	return s.remove(e, state, forgetAt)
}

func (r *replay) cancelGroup(d *decoder) error {
	group, forgetAt := string(d.text()), instant(d.word())
	if err := d.end(); err != nil {
		return err
	}
	m := r.q.stripeOf(group).heads[group]
	if m == nil {
		return fmt.Errorf("the record cancels group %q, which has no payments", group)
	}
	for m != nil {
		m = r.remove(m.shard, m.shard.slab.at(m.slot), StateCanceled, forgetAt)
	}
	return nil
}

func (r *replay) remember(d *decoder) error {
	id := string(d.text())
	f := idset.Finished{State: uint8(d.finishedState()), ForgetAt: int64(d.word()), Fingerprint: d.word()}
	d.require(len(id) > 0 && len(id) <= spec.MaxNameBytes)
	s, hash := r.q.shardOf(id), r.q.hasher.Hash(id)
	if err := cmp.Or(d.end(), r.vacate(s, hash, id)); err != nil {
		return err
	}
	s.ids.AddFinished(hash, id, f)
	s.scheduleForgetting(instant(f.ForgetAt))
	r.liveBytes += finishedBytes(1, len(id))
	return nil
}

// markExposed marks the payments that were ready at a crash as possibly
// delivered: their deliveries may not have reached the disk. A payment stops
// being ready only by a delivery or a cancel, so once at the end is enough.
func (r *replay) markExposed() {
	for _, s := range r.q.shards {
		s.ready.each(&s.slab, func(e *entry) {
			e.delivered = e.delivered || e.readyPosition() <= r.crashedAt
			e.setReadyPosition(0)
		})
	}
}

// resume takes up the work of a queue that has just got its journal. All that it
// changes is recorded, so that the next replay needn't decide it again.
func (r *replay) resume(clean bool) {
	q := r.q
	if !clean {
		r.crashedAt = r.applied
	}
	r.markExposed()
	first := q.shards[0]
	generation := max(first.generation, r.generation+generationGap)
	first.appendChange(openRecord(nil, !clean, generation), 0)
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
	leases := sortedTimers(s.leases)
	now := s.q.clock.Now()
	for _, t := range leases {
		s.leaveState(t.entry)
		s.enterState(t.entry, StateInFlight, now)
	}
	s.fireDueTimers()
	s.unlock()
}

// blockedHeads returns the heads that a crash cut off from their promotion.
func (q *Queue) blockedHeads() (heads []*member) {
	for _, g := range q.stripes {
		for _, head := range g.heads {
			if head.shard.slab.at(head.slot).state == StateBlocked {
				heads = append(heads, head)
			}
		}
	}
	return heads
}
