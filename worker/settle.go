package worker

import (
	"context"
	"errors"
	"time"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/heartbeat"
	"github.com/payq/payq/internal/spec"
)

const (
	// Settling is tried for one lease length, after which the receipt is stale. This
	// is the minimum, so that a short lease doesn't interrupt a slow call.
	minSettleTime = 5 * time.Second
	// A settleContext lasts this much longer than needed, so that the payments of
	// the next second can reuse it.
	settleSlack = time.Second
)

// planRetry sets the final verb and delay for a handler that neither succeeded nor
// settled its payment, and logs a failure.
func (p *pool) planRetry(m *payq.Message, r *result) {
	failed := r.verb != verbPostpone
	switch {
	case p.handling.Err() != nil:
		// The failure may be the shutdown's doing, so it must not count.
		r.verb = verbPostpone
	case r.useBackoff:
		r.delay = p.cfg.Backoff(m.Deliveries)
	}
	r.delay = min(max(r.delay, 0), spec.MaxDuration)
	if failed {
		p.log.failure(m, r)
	}
}

// settle records r for s.message, whose handler ended at about the given time.
func (s *slot) settle(r *result, ended time.Time) {
	p, m := s.pool, &s.message
	ctx := s.settling.until(p.detached, ended.Add(max(s.leaseLength, minSettleTime)))
	err := p.sendResult(ctx, m, r)
	if err == nil {
		return
	}

	retried := errors.Is(err, payq.ErrUnavailable)
	if retried {
		retrying, cancel := context.WithDeadline(p.handling, s.settling.deadline)
		defer cancel()
		err = heartbeat.Retry(retrying, err, func() error { return p.sendResult(ctx, m, r) })
	}
	if heartbeat.IsFinal(err) {
		p.stopWithError(err)
	}
	if err != nil {
		p.log.notSettled(m, r, err, retried)
	}
}

func (p *pool) sendResult(ctx context.Context, m *payq.Message, r *result) error {
	switch r.verb {
	case verbAck:
		return p.queue.Ack(ctx, m.ID, m.Receipt)
	case verbNack:
		return p.queue.Nack(ctx, m.ID, m.Receipt, r.delay, r.reason)
	case verbPostpone:
		return p.queue.Postpone(ctx, m.ID, m.Receipt, r.delay)
	case verbReject:
		return p.queue.Reject(ctx, m.ID, m.Receipt, r.reason)
	}
	return nil
}

// settleContext bounds a slot's settling calls, with one timer for many payments.
type settleContext struct {
	ctx      context.Context
	cancel   context.CancelFunc
	deadline time.Time
}

// until returns a context that ends at t, or up to settleSlack later.
func (c *settleContext) until(parent context.Context, t time.Time) context.Context {
	if c.deadline.Before(t) {
		c.release()
		c.deadline = t.Add(settleSlack)
		c.ctx, c.cancel = context.WithDeadline(parent, c.deadline)
	}
	return c.ctx
}

func (c *settleContext) release() {
	if c.cancel != nil {
		c.cancel()
	}
}
