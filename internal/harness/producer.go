package harness

import (
	"context"
	"time"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/history"
)

// loading reports whether producers should go on.
func (r *run) loading() bool {
	return r.ctx.Err() == nil && (r.ops.Load() < int64(r.Ops) || r.injecting.Load())
}

func (c *client) produce() {
	for c.loading() {
		if c.target.Capacity == 0 && c.unfinished.Load() >= int64(c.Backlog) {
			pause(c.ctx, shortPause)
			continue
		}
		batch := make([]payq.Payment, c.batchSize())
		for i := range batch {
			batch[i] = c.nextPayment()
		}
		c.submit(batch)
		for range batch {
			if c.chance(c.CancelRate) {
				c.callUntilAnswered(history.Event{Verb: history.Cancel, ID: c.knownPayment().ID})
			}
		}
	}
}

func (c *client) nextPayment() payq.Payment {
	draw := c.random.Float64()
	if draw >= c.DuplicateRate+c.ConflictRate {
		return c.payment(c.lastPayment.Add(1))
	}
	p := c.knownPayment()
	switch {
	case draw < c.DuplicateRate:
	case c.Groups > 0 && c.oneIn(4):
		p.Group = c.drawGroup(c.random)
	default:
		p.Amount++
	}
	return p
}

// knownPayment picks one that is long finished, one that is probably still in
// the queue, or one that another producer is submitting at this moment.
func (c *client) knownPayment() payq.Payment {
	next := c.lastPayment.Load() + 1
	reach := [...]int64{next, int64(c.Backlog), int64(c.Producers)}[c.random.IntN(3)]
	return c.payment(next - c.random.Int64N(min(reach, next)))
}

// submit offers the payments until each has an answer that a producer can act on.
func (c *client) submit(batch []payq.Payment) {
	for {
		events := make([]history.Event, len(batch))
		for i, p := range batch {
			events[i] = history.Event{
				Verb: history.Submit, ID: p.ID, Content: contentOf(p), Priority: int8(p.Priority), Duration: p.Delay,
			}
		}
		var again []payq.Payment
		var wait time.Duration
		for i, e := range c.send(context.Background(), request{Events: events, Payments: batch}).Events {
			switch {
			case e.Outcome == history.Unknown:
				wait = retryPause
			case e.Outcome == history.Full && c.loading():
				wait = shortPause
			case e.Outcome == history.Skipped && c.loading():
			default:
				continue
			}
			again = append(again, batch[i])
		}
		batch = again
		if len(batch) == 0 || !pause(c.ctx, wait) {
			return
		}
	}
}

// operate redrives or cancels dead letters, which would otherwise block every group
// in time. It stops when the load does, so the last dead letters stay for the audit.
func (c *client) operate() {
	for c.loading() {
		began := c.now()
		rep := c.askUntilAnswered(c.ctx, survey)
		took := c.now() - began
		if rep.Answered {
			// Calls of unknown outcome make the clients' own count drift.
			c.unfinished.Store(int64(rep.Unfinished))
		}
		for _, id := range rep.Dead {
			verb := history.Cancel
			if c.oneIn(3) {
				verb = history.Redrive
			}
			c.callUntilAnswered(history.Event{Verb: verb, ID: id})
		}
		pause(c.ctx, min(max(4*took, 2*shortPause), 5*retryPause))
	}
}
