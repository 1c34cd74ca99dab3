package payq

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// The sweeper is the queue's one goroutine. It fires the timers of leases and delays,
// so that waiting receivers wake on time. It also frees the memory of forgotten ids,
// and prepares memory for new ones. No answer depends on it, because a call either
// fires the timers that could change its answer, or checks its own lease's deadline.
//
// Its two times are lower bounds. They are lowered at once, but raised only when they
// are reached. So a steady load writes them about once in a lease's length.
type sweeper struct {
	due atomic.Int64 // no later than any shard's due time; written under mu

	mu       sync.Mutex
	forgetAt instant // no later than any shard's forgetAt

	earlier    chan struct{} // signals that one of the times has been lowered
	stop, done chan struct{}
}

func (w *sweeper) init() {
	w.due.Store(int64(never))
	w.forgetAt = never
	w.earlier = make(chan struct{}, 1)
}

// wakeBy makes sure that the sweeper runs by each of these times. It must be called
// after the shard has lowered its own time.
func (w *sweeper) wakeBy(due, forgetAt instant) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if int64(due) >= w.due.Load() && forgetAt >= w.forgetAt {
		return
	}
	w.due.Store(min(w.due.Load(), int64(due)))
	w.forgetAt = min(w.forgetAt, forgetAt)
	select {
	case w.earlier <- struct{}{}:
	default:
	}
}

func (w *sweeper) next() instant {
	w.mu.Lock()
	defer w.mu.Unlock()
	return min(instant(w.due.Load()), w.forgetAt)
}

func (q *Queue) startSweeper() {
	q.sweeper.stop, q.sweeper.done = make(chan struct{}), make(chan struct{})
	go q.runSweeper()
}

func (q *Queue) stopSweeper() {
	close(q.sweeper.stop)
	<-q.sweeper.done
}

func (q *Queue) runSweeper() {
	w := &q.sweeper
	defer close(w.done)
	alarm := time.NewTimer(0)
	defer alarm.Stop()
	for {
		select {
		case <-w.stop:
			return
		case <-w.earlier:
		case <-alarm.C:
		case <-q.idMemory.Low():
			q.idMemory.Fill()
		}
		q.fireTimers()
		q.forgetIDs()
		if next := w.next(); next == never {
			alarm.Stop()
		} else {
			alarm.Reset(time.Duration(next - q.clock.Now()))
		}
	}
}

// fireTimers fires, in every shard, the timers that were due when it was called.
func (q *Queue) fireTimers() {
	now := int64(q.clock.Now())
	if now < q.sweeper.due.Load() {
		return
	}
	for _, s := range q.shards {
		if now >= s.due.Load() {
			s.mu.Lock()
			s.fireDueTimers()
			s.unlock()
		}
	}
	q.raiseDue()
}

// raiseDue raises the sweeper's due time to the earliest of the shards'. A shard
// lowers its own time before the sweeper's, so none is missed while mu is held. It
// never lowers the time, because only wakeBy wakes the sweeper when it does so.
func (q *Queue) raiseDue() {
	q.sweeper.mu.Lock()
	defer q.sweeper.mu.Unlock()
	due := int64(never)
	for _, s := range q.shards {
		due = min(due, s.due.Load())
	}
	q.sweeper.due.Store(max(due, q.sweeper.due.Load()))
}

// fireDueTimers ends the leases and delays that are due, and returns the present time,
// at which none is. It needs the mutex. After a mass expiry it unlocks the shard now
// and then, so the caller must not rely on anything that it read before.
func (s *shard) fireDueTimers() instant {
	for {
		now := s.q.clock.Now()
		if int64(now) < s.due.Load() {
			return now
		}
		if firedAll := s.fireSomeTimers(now); firedAll {
			return now
		}
		s.unlock()
		runtime.Gosched() // otherwise this goroutine would win the mutex straight back
		s.mu.Lock()
	}
}

// fireSomeTimers fires up to maxPerLockHold of the timers that are due. Each takes
// effect as of its own time, so that its payment keeps its turn in the ready list.
func (s *shard) fireSomeTimers(now instant) (firedAll bool) {
	for range maxPerLockHold {
		switch t := s.nextTimer(); {
		case t.at > now:
			s.due.Store(int64(t.at))
			return true
		case t.entry.state == StateInFlight:
			s.expire(t.entry, t.at)
		default:
			s.requeue(t.entry, t.at, t.at)
		}
	}
	return false
}

// forgetTime returns when an id that finishes now is forgotten, which is between one
// and one and a half retentions later. Rounding up gives many ids the same time, so
// that they can share blocks of memory, which are then freed whole.
func (q *Queue) forgetTime(now instant) instant {
	if q.cfg.Retention == 0 {
		return never
	}
	step := max(instant(q.cfg.Retention)/2, 1)
	return (now/step*step + step).Add(q.cfg.Retention)
}

// forgetIDs frees some of each shard's forgotten ids. If more remain, the sweeper
// comes straight back to it after firing the timers. Unfinished ids are never forgotten.
func (q *Queue) forgetIDs() {
	now, w := q.clock.Now(), &q.sweeper
	w.mu.Lock()
	reached := now >= w.forgetAt
	if reached {
		w.forgetAt = never
	}
	w.mu.Unlock()
	if !reached {
		return
	}
	next := never
	for _, s := range q.shards {
		s.mu.Lock()
		s.forgetSomeIDs(now)
		next = min(next, s.forgetAt)
		s.unlock()
	}
	w.wakeBy(never, next)
	if next == never {
		q.idMemory.Empty()
	}
}

// forgetSomeIDs frees ids whose time has come, until it has freed over maxPerLockHold.
func (s *shard) forgetSomeIDs(now instant) {
	for freed := 0; freed <= maxPerLockHold && int64(now) >= s.ids.NextForget(); {
		ids, idBytes := s.ids.Forget(int64(now))
		s.logForgotten(ids, idBytes)
		freed += ids
	}
	s.forgetAt = instant(s.ids.NextForget())
}

// scheduleForgetting makes sure that the sweeper visits the shard by the time t.
func (s *shard) scheduleForgetting(t instant) {
	if t < s.forgetAt {
		s.forgetAt = t
		s.q.sweeper.wakeBy(never, t)
	}
}
