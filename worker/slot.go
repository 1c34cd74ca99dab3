package worker

import (
	"context"
	"sync"
	"time"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/heartbeat"
)

// slot handles one payment at a time.
//
// Most handlers return long before their lease needs renewing, so a slot doesn't
// set a timer for each. It leaves one timer running, which looks at whichever
// payment is current when it fires. A payment that is handled quickly then costs
// one clock read and one allocation, its context.
type slot struct {
	pool *pool

	// These belong to the slot's goroutine.
	message     payq.Message
	started     time.Time     // when the current handler was called
	leaseLength time.Duration // of a renewal
	lateInARow  int           // payments in a row that came too late to start
	settling    settleContext

	mu           sync.Mutex
	current      *handlerContext // nil between handlers
	lease        heartbeat.Lease // as it was received
	renewing     bool            // current's renewals have begun
	renewalTimer *time.Timer
	timerDue     time.Time // zero when the timer is stopped
}

// serve is the slot's goroutine.
func (s *slot) serve() {
	for s.pool.awaitPayment(&s.message) {
		s.handle()
		s.message = payq.Message{} // an idle slot must not keep a Body alive
	}
	s.settling.release()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.renewalTimer != nil {
		s.renewalTimer.Stop()
	}
}

// handle runs the handler on s.message and settles it, however the handler ends.
func (s *slot) handle() {
	p, m := s.pool, &s.message
	left := time.Until(m.Deadline)
	s.started = m.Deadline.Add(-left)
	s.leaseLength = p.estimateLeaseLength(left)
	if left <= 0 || p.handling.Err() != nil {
		s.postponeUnstarted()
		return
	}
	s.lateInARow = 0

	ctx := &handlerContext{pool: p, deadline: s.started.Add(p.cfg.Timeout)}
	s.startTracking(ctx)
	var r result
	inGoexit := true
	defer func() {
		s.finishAndSettle(ctx, &r)
		if inGoexit { // nothing stops a Goexit, so the slot moves to a new goroutine
			p.slots.Go(s.serve)
		}
	}()
	s.call(ctx, &r)
	inGoexit = false
}

// postponeUnstarted hands back a payment that arrived too late to start. If its lease
// ran out, the queue has already counted the attempt. One such payment may mean that
// the process was paused. Several in a row mean that the lease is shorter than a
// receive takes, so the slot slows down, or the whole backlog would become dead letters.
func (s *slot) postponeUnstarted() {
	s.pool.log.notStarted(&s.message)
	s.settle(&result{verb: verbPostpone}, s.started)
	s.lateInARow++
	if s.lateInARow > 1 {
		heartbeat.Pause(s.pool.intake, s.lateInARow-1)
	}
}

// estimateLeaseLength returns the length of a renewal. Without Config.Visibility it
// learns that from the time that new leases have left.
func (p *pool) estimateLeaseLength(left time.Duration) time.Duration {
	if p.cfg.Visibility > 0 {
		return p.cfg.Visibility
	}
	// A slow Receive makes a lease look short, so the longest seen is the best guess.
	for {
		longest := time.Duration(p.longestLease.Load())
		if left <= longest || p.longestLease.CompareAndSwap(int64(longest), int64(left)) {
			return max(left, longest)
		}
	}
}

// call runs the handler and stores its result in r.
func (s *slot) call(ctx context.Context, r *result) {
	panicked := true
	defer func() {
		if panicked {
			*r = resultOfPanic(recover())
		}
	}()
	*r = resultOf(s.pool.handler(ctx, s.message))
	panicked = false
}

// startTracking makes ctx current, and makes sure that the timer fires no later than
// its first renewal is due.
func (s *slot) startTracking(ctx *handlerContext) {
	m := &s.message
	s.mu.Lock()
	defer s.mu.Unlock()
	s.current, s.renewing = ctx, false
	s.lease = heartbeat.Lease{ID: m.ID, Receipt: m.Receipt, Length: s.leaseLength, Deadline: m.Deadline}
	if due := s.firstRenewal(); s.timerDue.IsZero() || due.Before(s.timerDue) {
		s.setTimer(due)
	}
}

// finishAndSettle ends ctx, and with it the renewals, and settles the payment.
func (s *slot) finishAndSettle(ctx *handlerContext, r *result) {
	s.mu.Lock()
	s.current = nil
	slow := s.renewing
	s.mu.Unlock()
	ctx.end()

	ended := s.started // saves a clock read, and is close enough if no renewal was due
	if slow || r.verb != verbAck {
		ended = time.Now()
	}
	if r.verb != verbAck && r.verb != verbNone {
		s.pool.planRetry(&s.message, r)
	}
	s.settle(r, ended)
}

// firstRenewal needs s.mu.
func (s *slot) firstRenewal() time.Time { return s.lease.Deadline.Add(-s.lease.Margin()) }

// setTimer needs s.mu.
func (s *slot) setTimer(at time.Time) {
	s.timerDue = at
	if s.renewalTimer == nil {
		s.renewalTimer = time.AfterFunc(time.Until(at), s.onTimer)
	} else {
		s.renewalTimer.Reset(time.Until(at))
	}
}

// onTimer starts the current payment's renewals if they are due, and otherwise waits again.
func (s *slot) onTimer() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.timerDue = time.Time{}
	if s.current == nil || s.renewing {
		return
	}
	if due := s.firstRenewal(); time.Until(due) > 0 {
		s.setTimer(due)
		return
	}
	s.renewing = true
	ctx, lease := s.current, s.lease
	s.pool.renewals.Go(func() { s.pool.renew(ctx.build(), lease) })
}

// renew keeps a lease until its handler's context ends. The slot doesn't wait for
// it, since a renewal can be blocked by the handler's own transaction.
func (p *pool) renew(ctx *builtContext, lease heartbeat.Lease) {
	// A loss isn't logged here: a handler that settles its own payment causes one.
	err := lease.Keep(p.handling, p.queue, ctx.Done(), func() { ctx.cancel(ErrLeaseLost) })
	if heartbeat.IsFinal(err) {
		p.stopWithError(err)
	}
	p.log.renewalsEnded(lease.ID, err)
}
