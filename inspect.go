package payq

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"math"
	"slices"
	"time"

	"github.com/payq/payq/internal/spec"
)

// enterToRead is the first check of the calls that still answer after Close.
func (q *Queue) enterToRead(ctx context.Context) error {
	if err := q.failure.Load(); err != nil {
		return *err
	}
	return spec.ContextErr(ctx)
}

// Lookup returns a payment's status, or [ErrNotFound] if its id was never
// accepted or has been forgotten.
func (q *Queue) Lookup(ctx context.Context, id string) (Status, error) {
	if err := cmp.Or(q.enterToRead(ctx), spec.CheckName("ID", id)); err != nil {
		return Status{}, err
	}
	var err error
	s := q.shardOf(id)
	now := s.lockAndFireTimers()
	e, state := s.find(id, now)
	status := Status{Payment: Payment{ID: id}, State: state}
	if e != nil {
		status = s.status(e, now)
	}
	s.unlock()
	if state == 0 {
		err = spec.NotFound(id)
	}
	if err := q.awaitSync(err); err != nil {
		return Status{}, err
	}
	return status, nil
}

func (s *shard) status(e *entry, now instant) Status {
	c := &s.q.clock
	status := Status{
		State:       e.state,
		Deliveries:  int(e.deliveries),
		Delivered:   e.delivered,
		SubmittedAt: e.submittedAt.Wall(),
		Reason:      e.reason(),
	}
	e.payment(&status.Payment)
	switch {
	case e.state == StateDead:
		status.DiedAt = c.Time(e.at)
	case e.state == StateInFlight, e.state == StateDelayed, e.state == StateBlocked && status.Delay > 0 && now < e.at:
		status.VisibleAt = c.Time(e.at)
	}
	if e.state == StateInFlight && e.extras != nil {
		status.Owner = e.extras.owner
	}
	return status
}

// List yields the payments in one unfinished state, without leasing them. An
// error is the last thing that it yields.
//
// Each payment that stays in the state throughout comes exactly once. The loop
// may call the queue, since no lock is held. Statuses are read ahead, so a payment
// may have left the state by the time it comes. The blocked payments of a group
// come in their order, and no other order is promised.
func (q *Queue) List(ctx context.Context, state State) iter.Seq2[Status, error] {
	return func(yield func(Status, error) bool) {
		if err := q.list(ctx, state, yield); err != nil {
			yield(Status{}, err)
		}
	}
}

func (q *Queue) list(ctx context.Context, state State, yield func(Status, error) bool) error {
	if err := q.enterToRead(ctx); err != nil {
		return err
	}
	if !state.unfinished() {
		return fmt.Errorf("%w: the State to list is %s, and must be ready, delayed, blocked, in_flight or dead", ErrInvalid, state)
	}
	chunks := q.locate(state)
	if state == StateBlocked {
		chunks = inGroupOrder(chunks)
	}
	var statuses []Status
	for locations := range chunks {
		statuses = statuses[:0]
		for _, l := range locations {
			statuses = l.appendStatus(statuses, state)
		}
		// This waits once for the chunk, because on a busy journal each wait costs a sync.
		if err := q.awaitSync(nil); err != nil {
			return err
		}
		for _, status := range statuses {
			if err := q.enterToRead(ctx); err != nil {
				return err
			}
			if !yield(status, nil) {
				return nil
			}
		}
	}
	return q.awaitSync(nil) // a payment's absence from the list reveals a change too
}

// A location is where List saw a payment.
type location struct {
	shard *shard
	slot  slot
	order uint64 // in its group
}

func (s *shard) locationOf(e *entry) location {
	if e.member == nil {
		return location{s, e.slot, 0}
	}
	return location{s, e.slot, e.member.order}
}

// locate walks the slabs, and yields the locations of the entries in one state, in
// chunks that share one slice. Entries never move, so it meets each once. It leaves out
// the pages that a shard adds meanwhile, or it could chase new payments for ever.
func (q *Queue) locate(state State) iter.Seq[[]location] {
	return func(yield func([]location) bool) {
		var found []location
		for _, s := range q.shards {
			for number, pages := 0, math.MaxInt; number < pages; number++ {
				s.lockAndFireTimers()
				pages = min(pages, len(s.slab.pages))
				if s.counts[state] == 0 {
					pages = 0
				}
				if number < pages {
					s.slab.pages[number].each(state, func(e *entry) { found = append(found, s.locationOf(e)) })
				}
				s.unlock()
				if len(found) >= maxPerLockHold {
					if !yield(found) {
						return
					}
					found = found[:0]
				}
			}
		}
		yield(found)
	}
}

func inGroupOrder(chunks iter.Seq[[]location]) iter.Seq[[]location] {
	var all []location
	for locations := range chunks {
		all = append(all, locations...)
	}
	slices.SortFunc(all, func(a, b location) int { return cmp.Compare(a.order, b.order) })
	return slices.Chunk(all, maxPerLockHold)
}

// appendStatus locks the shard, and describes the payment at l if it is still in the state.
func (l location) appendStatus(statuses []Status, state State) []Status {
	s := l.shard
	now := s.lockAndFireTimers()
	defer s.unlock()
	if e := s.slab.find(l.slot); e != nil && e.state == state && s.locationOf(e) == l {
		return append(statuses, s.status(e, now))
	}
	return statuses
}

// Stats counts the payments and what has happened to them. It visits one shard at
// a time, so it is exact only on a quiet queue. Its cost doesn't grow with the backlog.
func (q *Queue) Stats(ctx context.Context) (Stats, error) {
	if err := q.enterToRead(ctx); err != nil {
		return Stats{}, err
	}
	var stats Stats
	for _, s := range q.shards {
		now := s.lockAndFireTimers()
		s.addTo(&stats, now)
		s.unlock()
	}
	if err := q.awaitSync(nil); err != nil {
		return Stats{}, err
	}
	return stats, nil
}

func (s *shard) addTo(stats *Stats, now instant) {
	stats.Ready += int(s.counts[StateReady])
	stats.Delayed += int(s.counts[StateDelayed])
	stats.Blocked += int(s.counts[StateBlocked])
	stats.InFlight += int(s.counts[StateInFlight])
	stats.Dead += int(s.counts[StateDead])
	stats.Remembered += s.ids.Remembered(int64(now))
	for rank := range priorityCount {
		if s.ready.has(rank) {
			stats.OldestReady = max(stats.OldestReady, time.Duration(now-s.ready.oldest(&s.slab, rank).at))
		}
	}
	stats.Submitted += s.counters.submitted
	stats.Duplicates += s.counters.duplicates
	stats.Conflicts += s.counters.conflicts
	stats.Delivered += s.counters.delivered
	stats.Acked += s.counters.acked
	stats.Expired += s.counters.expired
	stats.Nacked += s.counters.nacked
	stats.DeadLettered += s.counters.deadLettered
	stats.StaleReceipts += s.staleReceipts.Load()
}

// WaitIdle returns once no payment is ready, delayed, in flight or about to become
// the head of its group. Dead payments, and those behind them, may remain.
func (q *Queue) WaitIdle(ctx context.Context) error {
	// A shard that runs out of work wakes only one waiter, which looks on behalf of all.
	// If it finds another busy shard, it asks that one for the next wake-up.
	for idle := false; !idle; {
		if err := q.enter(ctx); err != nil {
			q.idleWaiters.Wake("", 1) // this call may have been the one to look
			return err
		}
		q.idleWaiters.Wait(ctx, "", func() bool {
			// Work can move from a shard that is still to be visited to one that already
			// was. If no shard ran out of work between two rounds that both found none,
			// there was a moment at which all were idle.
			first, busy := q.idleRound()
			if !busy {
				q.awaitStripes()
				var second uint64
				second, busy = q.idleRound()
				idle = !busy && first == second
			}
			return !busy || q.stoppedErr() != nil
		})
	}
	q.idleWaiters.WakeAll()
	return q.awaitSync(nil)
}

// idleRound adds up how often the shards have run out of work. It stops at the first
// busy shard, and asks that shard for a wake-up when it becomes idle.
func (q *Queue) idleRound() (idled uint64, busy bool) {
	for _, s := range q.shards {
		s.lockAndFireTimers()
		idled, busy = idled+s.idleCount, s.busy()
		s.idleWanted = busy
		s.unlock()
		if busy {
			break
		}
	}
	return idled, busy
}
