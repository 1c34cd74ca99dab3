package payq

import (
	"maps"
	"sync"
)

// A stripe is one mutex's share of the table of groups. Payments are sharded by id,
// so a group spans shards, and its order is kept here.
//
// Whenever the mutex is free, a group's head is in some unfinished state other than
// blocked, and its other payments are blocked.
type stripe struct {
	mu    sync.Mutex
	heads map[string]*member
	peak  int // the most groups that heads has held
	// generation is at least that of every lease of a payment that has left one of
	// these groups. A new head's shard is raised to it, so a group's generations keep
	// rising from shard to shard, even after the group has been empty.
	generation uint64
	joined     uint64
	spare      spares[member]
}

// A map that never held more groups than this isn't worth shrinking.
const smallGroupTable = 256

// A member is a payment's node in the circular list of its group, so the node before
// the head is the tail. The stripe's mutex guards the links and isHead. The other
// fields are written under the shard's mutex too, and can be read under either.
type member struct {
	previous, next *member
	isHead         bool

	slot   slot
	shard  *shard
	stripe *stripe
	group  string
	order  uint64 // rises along the group
}

func (q *Queue) stripeOf(group string) *stripe { return q.stripes[hashOnto(group, len(q.stripes))] }

// awaitStripes waits for the calls that are in the middle of changing a group's head.
func (q *Queue) awaitStripes() {
	for _, g := range q.stripes {
		awaitUnlock(&g.mu)
	}
}

// join adds a payment at the back of a group. It needs the stripe's mutex and the shard's.
func (g *stripe) join(group string, s *shard, at slot) *member {
	g.joined++
	m := g.spare.get()
	m.slot, m.shard, m.stripe, m.group, m.order = at, s, g, group, g.joined
	if head := g.heads[group]; head != nil {
		m.previous, m.next = head.previous, head
		m.previous.next, head.previous = m, m
		return m
	}
	if g.heads == nil {
		g.heads = map[string]*member{}
	}
	m.previous, m.next, m.isHead = m, m, true
	g.heads[group] = m
	g.peak = max(g.peak, len(g.heads))
	s.generation = max(s.generation, g.generation)
	return m
}

// leave takes a payment out of its group, and returns the new head if that
// makes one. It needs the stripe's mutex and that of the payment's shard.
func (m *member) leave() (newHead *member) {
	g := m.stripe
	g.generation = max(g.generation, m.shard.generation)
	m.previous.next, m.next.previous = m.next, m.previous
	if m.next == m {
		g.drop(m.group)
	} else if m.isHead {
		newHead = m.next
		newHead.isHead = true
		g.heads[newHead.group] = newHead
	}
	g.spare.put(m)
	return newHead
}

func (g *stripe) drop(group string) {
	delete(g.heads, group)
	if g.peak > smallGroupTable && len(g.heads) < g.peak/8 {
		// A map never shrinks, and neither does its clone.
		g.heads, g.peak = maps.Collect(maps.All(g.heads)), len(g.heads)
	}
}

// promote unblocks a new head. The caller must hold the stripe, and no shard.
func (m *member) promote() {
	s := m.shard
	now := s.lockAndFireTimers()
	s.generation = max(s.generation, m.stripe.generation)
	e := s.slab.at(m.slot)
	due := e.at
	if e.extras == nil || e.extras.delay == 0 {
		due = now // a journal may have been reopened under a clock before the submit
	}
	s.requeue(e, due, now)
	s.unlock()
}

// A groupLock is the stripe that a call holds in order to finish a payment of a group.
// The call learns the group only once it has locked the shard, but stripes come before
// shards in the lock order. The zero value holds nothing.
type groupLock struct {
	stripe  *stripe
	newHead *member // the result of shard.finish
}

// lockStripeOrRetry makes sure that the stripe of e's group is held, if e has a
// group. It is called, and returns, with s locked. If it had to unlock s to
// keep the lock order, it returns true, and the caller must find the payment again.
func (l *groupLock) lockStripeOrRetry(s *shard, e *entry) (retry bool) {
	if e.member == nil {
		return false
	}
	return l.switchTo(e.member.stripe, s)
}

func (l *groupLock) switchTo(wanted *stripe, s *shard) (retry bool) {
	if wanted == l.stripe {
		return false
	}
	if l.stripe == nil && wanted.mu.TryLock() { // out of order, but safe since it never waits
		l.stripe = wanted
		return false
	}
	s.unlock()
	l.promoteAndUnlock()
	wanted.mu.Lock()
	l.stripe = wanted
	s.mu.Lock()
	return true
}

// promoteAndUnlock unblocks the new head, if there is one, and unlocks the stripe, if
// one is held. The caller must hold no shard.
func (l *groupLock) promoteAndUnlock() {
	if l.stripe != nil {
		l.promoteAndUnlockHeld() // a separate method, so that this check is inlined
	}
}

func (l *groupLock) promoteAndUnlockHeld() {
	if l.newHead != nil {
		l.newHead.promote()
	}
	l.stripe.mu.Unlock()
	*l = groupLock{}
}
