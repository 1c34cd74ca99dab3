package history

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"
)

// Property names a promise that a history can break.
type Property string

// The properties.
const (
	AcceptedOnce   Property = "accepted-once"   // an id is accepted once, and a repeat gets the fitting refusal
	FinishedOnce   Property = "finished-once"   // a payment is acked or canceled once, and is then gone
	Intact         Property = "intact"          // what comes out is what went in
	ExclusiveLease Property = "exclusive-lease" // a payment's leases never overlap
	UniqueReceipt  Property = "unique-receipt"  // no receipt is issued twice
	StaleRefused   Property = "stale-refused"   // only a live lease's receipt is honoured
	LiveHonoured   Property = "live-honoured"   // a lease lasts as long as its holder was told
	Fencing        Property = "fencing"         // generations rise, for a payment and for a group
	GroupOrder     Property = "group-order"     // a group's payments never overlap or pass each other
	DelayKept      Property = "delay-kept"      // nothing is delivered before it is due
	PriorityKept   Property = "priority-kept"   // no receive overlooks a ready payment of higher priority
	DeadLetters    Property = "dead-letters"    // deliveries are counted, and a payment dies exactly when it should
	ExactCapacity  Property = "exact-capacity"  // the queue is full at its capacity, no sooner and no later
	NothingLost    Property = "nothing-lost"    // an accepted payment ends as its calls say
	NothingLeft    Property = "nothing-left"    // only dead payments, and those behind them, outlast the drain
	NoLeak         Property = "no-leak"         // no goroutine outlives the queue
)

// Violation is one broken promise.
type Violation struct {
	Property Property
	IDs      []string // the payments whose events show it
	Detail   string
}

// Counts says how much of interest happened in a history.
type Counts struct {
	Accepted    int `json:"accepted"`
	Duplicates  int `json:"duplicates"`
	Conflicts   int `json:"conflicts"`
	Full        int `json:"full"`
	Deliveries  int `json:"deliveries"`
	Expiries    int `json:"expiries"` // leases that ran out, not those that a restart ended
	StaleAcks   int `json:"stale_acks"`
	Heartbeats  int `json:"heartbeats"`
	Nacks       int `json:"nacks"`
	DeadLetters int `json:"dead_letters"` // deaths, of which a redriven payment can have several
	Redrives    int `json:"redrives"`
	Unknown     int `json:"unknown"`
	Completed   int `json:"completed"`
	Canceled    int `json:"canceled"`
	Dead        int `json:"dead"`
	Blocked     int `json:"blocked"`
}

// Result is the judgement of a history.
type Result struct {
	Violations []Violation
	Counts     Counts
}

// never is later than any event, with room to add a duration to it.
const never = time.Duration(math.MaxInt64 / 2)

type checker struct {
	*History
	Result

	payments     []*payment // in order of first mention, so that results are deterministic
	byID         map[string]*payment
	restarts     []time.Duration     // sorted
	lostReceives spanIndex           // receives of unknown outcome, which may have leased anything
	receives     []*Event            // those that delivered, or found the queue empty
	refusals     []*Event            // submits that found it full
	ready        map[int8]*spanIndex // by priority, spans in which a payment was certainly ready
}

// Check judges h, and leaves it unchanged.
func Check(h *History) Result {
	c := &checker{History: h, byID: map[string]*payment{}, ready: map[int8]*spanIndex{}}
	c.index()
	for _, p := range c.payments {
		c.checkAcceptance(p)
		c.checkLeases(p)
		c.checkFinish(p)
		c.checkDeliveryCounts(p)
	}
	c.checkGroups()
	c.checkPriorities()
	c.checkCapacity()
	c.checkAudit()
	if h.Leaked != "" {
		c.Violations = append(c.Violations, Violation{Property: NoLeak, Detail: h.Leaked})
	}
	return c.Result
}

// index sorts the events by payment.
func (c *checker) index() {
	for i := range c.Events {
		if e := &c.Events[i]; e.Verb == Restart {
			c.restarts = append(c.restarts, e.Start)
		}
	}
	slices.Sort(c.restarts)

	issued := map[string]*Event{}
	for i := range c.Events {
		e := &c.Events[i]
		c.count(e)
		switch e.Verb {
		case Restart:
		case Receive, TryReceive:
			c.indexReceive(e, issued)
		case Submit:
			p := c.payment(e.ID)
			p.submits = append(p.submits, e)
			if e.Outcome == OK {
				p.position = i
			}
		case Ack, Extend, Nack, Postpone, Reject:
			p := c.payment(e.ID)
			p.uses = append(p.uses, e)
		case Redrive, Cancel:
			p := c.payment(e.ID)
			p.commands = append(p.commands, e)
		case Lookup:
			if e.Outcome != Unknown {
				c.payment(e.ID).audit = e
			}
		}
	}
	c.lostReceives.build()
}

func (c *checker) indexReceive(e *Event, issued map[string]*Event) {
	switch e.Outcome {
	case Unknown:
		c.lostReceives.add(span{from: e.Start, to: c.latestEffect(e)})
	case Empty:
		c.receives = append(c.receives, e)
	case OK:
		c.receives = append(c.receives, e)
		p := c.payment(e.ID)
		if first, again := issued[e.Receipt]; again {
			c.reportPair(UniqueReceipt, c.payment(first.ID), p, "receipt %s was issued twice", e.Receipt)
		}
		issued[e.Receipt] = e
		p.leases = append(p.leases, &lease{grant: e})
	default:
	}
}

func (c *checker) count(e *Event) {
	switch {
	case e.Outcome == Unknown:
		c.Counts.Unknown++
	case e.Outcome == Duplicate:
		c.Counts.Duplicates++
	case e.Outcome == Conflict:
		c.Counts.Conflicts++
	case e.Outcome == Full:
		c.Counts.Full++
		c.refusals = append(c.refusals, e)
	case e.Outcome == Stale && e.Verb == Ack:
		c.Counts.StaleAcks++
	case e.Outcome != OK:
	case e.Verb == Receive || e.Verb == TryReceive:
		c.Counts.Deliveries++
	case e.Verb == Extend && e.Duration > 0:
		c.Counts.Heartbeats++
	case e.Verb == Nack:
		c.Counts.Nacks++
	case e.Verb == Redrive:
		c.Counts.Redrives++
	}
}

func (c *checker) payment(id string) *payment {
	p := c.byID[id]
	if p == nil {
		p = &payment{id: id}
		c.byID[id] = p
		c.payments = append(c.payments, p)
	}
	return p
}

// latestEffect returns the latest instant at which e can have taken effect.
func (c *checker) latestEffect(e *Event) time.Duration {
	if e.Outcome == Unknown {
		return c.nextRestart(e.Start + 1)
	}
	return e.End
}

// nextRestart returns the first restart at or after t, or never.
func (c *checker) nextRestart(t time.Duration) time.Duration {
	if i, _ := slices.BinarySearch(c.restarts, t); i < len(c.restarts) {
		return c.restarts[i]
	}
	return never
}

// mayHaveUnseenLease reports whether a lease that nobody was told of can have begun
// between from and to.
func (c *checker) mayHaveUnseenLease(from, to time.Duration) bool {
	s, ok := c.lostReceives.latestEnding(to + 1)
	return ok && s.to >= from
}

func (c *checker) report(broken Property, p *payment, format string, args ...any) {
	c.reportPair(broken, p, p, format, args...)
}

func (c *checker) reportPair(broken Property, a, b *payment, format string, args ...any) {
	ids := slices.Compact([]string{a.id, b.id})
	c.Violations = append(c.Violations, Violation{broken, ids, fmt.Sprintf(format, args...)})
}

func byStart(a, b *Event) int { return cmp.Compare(a.Start, b.Start) }
