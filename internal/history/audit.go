package history

import (
	"fmt"
	"slices"
)

func (p *payment) endedAs(s State) bool { return p.audit != nil && p.audit.State == s }

// endState returns the state that the audit found p in or, without an audit,
// the one that a confirmed call left it in.
func (p *payment) endState() State {
	if p.audit != nil {
		return p.audit.State
	}
	return p.confirmedFinish()
}

// confirmedFinish returns the state that a successful ack or cancel left p in, or 0.
func (p *payment) confirmedFinish() State {
	for _, e := range p.finishers() {
		if e.Outcome == OK {
			return finishedBy(e)
		}
	}
	return 0
}

func finishedBy(e *Event) State {
	if e.Verb == Ack {
		return Completed
	}
	return Canceled
}

// checkAudit compares where each payment ended with what its calls were told.
func (c *checker) checkAudit() {
	ends := map[State]*int{
		Completed: &c.Counts.Completed, Canceled: &c.Counts.Canceled,
		Dead: &c.Counts.Dead, Blocked: &c.Counts.Blocked,
	}
	unfinished := 0
	for _, p := range c.payments {
		if p.accept == nil {
			continue
		}
		state := p.endState()
		if n := ends[state]; n != nil {
			*n++
		}
		if state != 0 && state != Completed && state != Canceled {
			unfinished++
		}
		if c.Audited || p.audit != nil {
			c.checkEnd(p)
		}
	}
	if c.Audited && unfinished != c.Unfinished {
		c.Violations = append(c.Violations, Violation{
			Property: NothingLeft,
			Detail:   fmt.Sprintf("the queue counts %d unfinished payments, where the audit found %d", c.Unfinished, unfinished),
		})
	}
}

func (c *checker) checkEnd(p *payment) {
	if p.audit == nil || p.audit.Outcome != OK {
		c.report(NothingLost, p, "an accepted payment is gone")
		return
	}
	state := p.audit.State
	if want := p.confirmedFinish(); want != 0 {
		if state != want {
			c.report(FinishedOnce, p, "the payment was %s, and is now %s", want, state)
		}
		return
	}
	switch {
	case state == Completed || state == Canceled:
		if !slices.ContainsFunc(p.finishers(), func(e *Event) bool { return finishedBy(e) == state }) {
			c.report(NothingLost, p, "the payment is %s, and no call made it so", state)
		}
	case state == Dead:
		if !c.mayBeDead(p) {
			c.report(DeadLetters, p, "the payment is dead, without a rejection or a last delivery")
		}
	case state != Blocked || p.accept.Group == "":
		c.report(NothingLeft, p, "the payment is still %s after the drain", state)
	}
}
