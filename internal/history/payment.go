package history

import (
	"slices"
	"time"
)

// payment is everything recorded about one id, and what follows from it.
type payment struct {
	id       string
	submits  []*Event
	leases   []*lease // by generation, once checkLeases has run
	uses     []*Event // calls that presented a receipt
	commands []*Event // redrives and cancels
	audit    *Event
	position int // of the successful submit among all events

	// accept is the submit that was accepted, at the latest by acceptedBy. It is
	// nil if nothing shows that the queue ever held the payment.
	accept     *Event
	acceptedBy time.Duration

	// The payment was finished between these instants. finishFrom is never if
	// it can't have been, and finishBy is never unless it certainly was.
	finishFrom, finishBy time.Duration
}

// sightings returns the answers that show the queue to have known the payment.
func (p *payment) sightings() []*Event {
	var seen []*Event
	for _, e := range p.submits {
		if e.Outcome == Duplicate || e.Outcome == Conflict {
			seen = append(seen, e)
		}
	}
	for _, l := range p.leases {
		seen = append(seen, l.grant)
	}
	for _, e := range p.commands {
		if e.Outcome == OK || e.Outcome == WrongState {
			seen = append(seen, e)
		}
	}
	if p.audit != nil && p.audit.Outcome == OK {
		seen = append(seen, p.audit)
	}
	return seen
}

// contradiction says why accept can't be the submit behind a sighting, if so.
func contradiction(accept, seen *Event) (Property, string) {
	const unaccepted = "the queue knew the id before the submit that it accepted"
	same := accept.Content == seen.Content
	showsContent := seen.Verb == Receive || seen.Verb == TryReceive ||
		seen.Verb == Lookup && seen.State != Completed && seen.State != Canceled
	switch {
	case seen.End < accept.Start:
		return AcceptedOnce, unaccepted
	case seen.Outcome == Duplicate && !same:
		return AcceptedOnce, "a different payment under the same id was called a duplicate"
	case seen.Outcome == Conflict && same:
		return AcceptedOnce, "an exact repeat was called a conflict"
	case showsContent && (!same || seen.Priority != accept.Priority):
		return Intact, "the payment came back changed"
	}
	return "", ""
}

// acceptedSubmit picks the submit that put p in the queue. Failing a confirmed
// one, it is the earliest of unknown outcome that fits every sighting, since the
// earliest constrains the queue least.
func (c *checker) acceptedSubmit(p *payment, sightings []*Event) *Event {
	var confirmed *Event
	var unknown []*Event
	for _, e := range p.submits {
		switch {
		case e.Outcome == Unknown:
			unknown = append(unknown, e)
		case e.Outcome != OK:
		case confirmed != nil:
			c.report(AcceptedOnce, p, "the id was accepted twice")
		default:
			confirmed = e
		}
	}
	if confirmed != nil || len(unknown) == 0 || len(sightings) == 0 {
		return confirmed
	}
	slices.SortFunc(unknown, byStart)
	for _, e := range unknown {
		if !slices.ContainsFunc(sightings, func(seen *Event) bool {
			broken, _ := contradiction(e, seen)
			return broken != ""
		}) {
			return e
		}
	}
	return unknown[0]
}

func (c *checker) checkAcceptance(p *payment) {
	sightings := p.sightings()
	p.accept, p.acceptedBy = c.acceptedSubmit(p, sightings), never
	if p.accept == nil {
		if len(sightings) > 0 {
			c.report(AcceptedOnce, p, "the queue knew an id that it never accepted")
		}
		return
	}
	c.Counts.Accepted++
	if p.accept.Outcome == OK {
		p.acceptedBy = p.accept.End
	}
	for _, seen := range sightings {
		p.acceptedBy = min(p.acceptedBy, seen.End)
		if broken, why := contradiction(p.accept, seen); broken != "" {
			c.report(broken, p, "%s", why)
		}
	}
	for _, e := range p.submits {
		if (e.Outcome == Full || e.Outcome == Skipped) && e.Start > p.acceptedBy {
			c.report(AcceptedOnce, p, "a repeat was answered %q, as if it were new", e.Outcome)
		}
	}
	for _, e := range p.commands {
		if e.Outcome == NotFound && e.Start > p.acceptedBy {
			c.report(NothingLost, p, "%s didn't find an accepted payment", e.Verb)
		}
	}
}

// finishers returns the calls that finished p, or may have.
func (p *payment) finishers() []*Event {
	var calls []*Event
	for _, e := range p.uses {
		// An ack of unknown outcome did nothing if another delivery followed.
		if e.Verb == Ack && (e.Outcome == OK || e.Outcome == Unknown && p.lastReceiptIs(e.Receipt)) {
			calls = append(calls, e)
		}
	}
	for _, e := range p.commands {
		if e.Verb == Cancel && e.mayHaveWorked() {
			calls = append(calls, e)
		}
	}
	return calls
}

func (p *payment) lastReceiptIs(receipt string) bool {
	return len(p.leases) > 0 && p.leases[len(p.leases)-1].grant.Receipt == receipt
}

func (c *checker) checkFinish(p *payment) {
	p.finishFrom, p.finishBy = never, never
	var finish *Event
	for _, e := range p.finishers() {
		switch {
		case e.Outcome == Unknown:
			p.finishFrom = min(p.finishFrom, e.Start)
		case finish != nil:
			c.report(FinishedOnce, p, "the payment was finished twice, by %s and by %s", finish.Verb, e.Verb)
		default:
			finish = e
		}
	}
	if finish == nil {
		if p.audit != nil && p.audit.State != Completed && p.audit.State != Canceled {
			p.finishFrom = never
		}
		return
	}
	p.finishFrom, p.finishBy = finish.Start, finish.End
	for i, l := range p.leases {
		switch {
		case l.grant.Start > finish.End, i > 0 && p.leases[i-1].succeeded(Ack):
			c.report(FinishedOnce, p, "the payment was delivered after its %s", finish.Verb)
		case finish.Verb == Cancel && finish.End < c.earliestEnd(l):
			c.report(ExclusiveLease, p, "the payment was canceled under a live lease")
		}
	}
}
