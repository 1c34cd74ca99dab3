package payq

// This file decides which shard a call goes to. A call about one id goes to the shard
// that the id hashes to. A receive goes round the shards, and looks for ready work.

import (
	"math/bits"
	"sync/atomic"

	"github.com/cespare/xxhash/v2"

	"github.com/payq/payq/internal/cpu"
)

// turnLength is how many payments a receiver takes from one shard before it goes
// on to the next. Staying for a few finds the shard still in the core's cache.
const turnLength = 8

// hashOnto maps a name to a number below n. Multiplying is faster than a remainder.
func hashOnto(name string, n int) uint64 {
	number, _ := bits.Mul64(xxhash.Sum64String(name), uint64(n))
	return number
}

// shardOf returns the only shard that can hold an id. The shards never change while
// a queue is open.
func (q *Queue) shardOf(id string) *shard { return q.shards[hashOnto(id, len(q.shards))] }

// notePriority makes receivers look for a priority from now on. They skip those that
// no payment has had.
func (q *Queue) notePriority(rank int) {
	if q.ranksInUse.Load()&(1<<rank) == 0 {
		q.ranksInUse.Or(1 << rank)
	}
}

// A cursor is a receiver's position in the round of shards, for each priority. It
// counts turnLength steps to a shard.
//
// Every receive would write a single cursor, so there are many, and a goroutine
// mostly keeps to its own. Receivers that happen to share one at worst repeat a step.
type cursor struct {
	steps [priorityCount]atomic.Uint32
	_     cpu.Pad
}

const cursorBits = 6

// newCursors spreads the cursors evenly over the shards.
func newCursors(shards int) *[1 << cursorBits]cursor {
	cursors := new([1 << cursorBits]cursor)
	for i := range cursors {
		for rank := range priorityCount {
			cursors[i].steps[rank].Store(uint32(i * shards >> cursorBits * turnLength))
		}
	}
	return cursors
}

// take leases ready payments until r is full or none is left. It never waits.
func (q *Queue) take(r *receive) {
	if r.Group != "" {
		q.takeGroupHead(r)
		return
	}
	// The due time is read before the shards are. A timer that has fired by now shows
	// in its shard, and one that hasn't shows in this time, so none is missed.
	due := instant(q.sweeper.due.Load())
	if inTime := q.takeBefore(due, r); !inTime {
		q.fireTimers()
		q.takeBefore(never, r)
	}
}

// takeBefore goes round the shards for each priority, highest first, and locks only
// those that have something ready. Once the time due has come it stops and returns
// false, because a timer that hasn't fired may then hide a better payment.
func (q *Queue) takeBefore(due instant, r *receive) (inTime bool) {
	for ranks := q.ranksInUse.Load(); ranks != 0; {
		rank := bits.Len32(ranks) - 1
		ranks &^= 1 << rank
		steps := &q.cursors[cpu.StackHash(cursorBits)].steps[rank]
		step := steps.Load()
		for empty := 0; empty < len(q.shards); empty++ {
			before := r.taken
			if s := q.shards[step/turnLength]; s.ready.has(rank) {
				if inTime := s.takeBefore(due, r, rank); !inTime {
					return false
				}
			}
			if r.taken != before+1 {
				step |= turnLength - 1 // the shard had nothing, or gave a batch, so its turn is over
			}
			step++
			if int(step/turnLength) == len(q.shards) {
				step = 0
			}
			if r.taken > before {
				steps.Store(step)
				if r.taken == len(r.dst) {
					return true
				}
				empty = -1
			}
		}
	}
	return due == never || q.clock.Now() < due
}

// takeBefore locks the shard, and leases payments of one priority unless the time due has come.
func (s *shard) takeBefore(due instant, r *receive, rank int) (inTime bool) {
	now := s.lockAndFireTimers()
	if now < min(due, r.firstDeadline) && s.q.stoppedErr() == nil {
		deadline := now.Add(r.Visibility)
		deadlineTime := s.q.clock.Time(deadline)
		for limit := min(len(r.dst), r.taken+maxPerLockHold); r.taken < limit && s.ready.has(rank); {
			s.lease(s.ready.oldest(&s.slab, rank), r, deadline, deadlineTime)
		}
	}
	s.unlock()
	return now < due
}

// takeGroupHead leases the oldest payment of r's group, if it is ready.
func (q *Queue) takeGroupHead(r *receive) {
	g := q.stripeOf(r.Group)
	g.mu.Lock()
	defer g.mu.Unlock()
	head := g.heads[r.Group]
	if head == nil {
		return
	}
	s := head.shard
	now := s.lockAndFireTimers()
	if e := s.slab.at(head.slot); e.state == StateReady && q.stoppedErr() == nil {
		deadline := now.Add(r.Visibility)
		s.lease(e, r, deadline, q.clock.Time(deadline))
	}
	s.unlock()
}
