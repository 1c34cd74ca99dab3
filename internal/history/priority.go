package history

import (
	"maps"
	"slices"
	"time"
)

// recordReady records that p was ready from the instant from until l was granted,
// unless a receive of unknown outcome can have taken it since the instant since.
func (c *checker) recordReady(p *payment, since, from time.Duration, l *lease) {
	if from >= l.grant.Start || c.mayHaveUnseenLease(since, l.grant.End) {
		return
	}
	priority := p.accept.Priority
	if c.ready[priority] == nil {
		c.ready[priority] = &spanIndex{}
	}
	c.ready[priority].add(span{from, l.grant.Start, p})
}

// dueBy returns the latest instant at which p's own delay can have ended.
func (c *checker) dueBy(p *payment) time.Duration {
	return p.acceptedBy + p.accept.Duration + c.Slack
}

// recordReadyHeads finds when each payment of a group was certainly its head: once
// every call that can have finished a predecessor had returned.
func (c *checker) recordReadyHeads(members []*payment) {
	var finishes spanIndex
	for _, p := range members {
		finishes.add(span{p.finishFrom, p.finishBy, p})
	}
	finishes.build()
	for _, p := range members {
		if len(p.leases) == 0 {
			continue
		}
		from := c.dueBy(p)
		if last, ok := finishes.latestEnding(p.leases[0].grant.End + 1); ok {
			from = max(from, last.to)
		}
		c.recordReady(p, p.accept.Start, from, p.leases[0])
	}
}

// recordReadyAgain finds when p was certainly ready between two of its leases.
func (c *checker) recordReadyAgain(p *payment, l, next *lease) {
	settled := l.settlement()
	switch {
	case c.mayDie(l):
	case settled != nil:
		c.recordReady(p, l.grant.Start, settled.End+settled.Duration+c.Slack, next)
	case l.settledFrom() == never:
		_, deadline := c.deadline(l, callAfterAllOthers)
		c.recordReady(p, l.grant.Start, deadline, next)
	}
}

// checkPriorities looks for a receive that found nothing, or took a lower
// priority, while a payment was ready for the whole of the call.
func (c *checker) checkPriorities() {
	for _, p := range c.payments {
		if p.accept == nil {
			continue
		}
		for i, l := range p.leases {
			if i > 0 {
				c.recordReadyAgain(p, p.leases[i-1], l)
			} else if p.accept.Group == "" {
				c.recordReady(p, p.accept.Start, c.dueBy(p), l)
			}
		}
	}
	for _, priority := range slices.Sorted(maps.Keys(c.ready)) {
		ready := c.ready[priority]
		ready.build()
		for _, e := range c.receives {
			if e.Outcome == OK && e.Priority >= priority {
				continue
			}
			waiting, ok := ready.latestEnding(e.Start)
			switch {
			case !ok || waiting.to <= e.End:
			case e.Outcome == Empty:
				c.report(PriorityKept, waiting.of, "the payment was ready throughout this call: %v", e)
			default:
				c.reportPair(PriorityKept, waiting.of, c.byID[e.ID],
					"%s was delivered while %s, of higher priority, was ready", e.ID, waiting.of.id)
			}
		}
	}
}
