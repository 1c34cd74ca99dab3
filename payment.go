package payq

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/payq/payq/internal/spec"
)

// Payment is what a producer submits.
//
// ID, Group and Currency are UTF-8 with no control characters and no white
// space at either end. ID and Group must not begin with a byte-order mark (U+FEFF).
//
// A queue in memory or with a journal keeps the strings that it is given, without
// copying them, until the payment is finished. If ID, Body or another field is a short
// substring of a large request, the whole request stays in memory for that long. Pass
// such a field through [strings.Clone] first.
type Payment struct {
	// ID is the idempotency key: required, and at most 255 bytes.
	ID string
	// Amount is in minor units, and above zero.
	Amount int64
	// Currency has at most 16 bytes. The queue gives it no meaning.
	Currency string
	// Group has at most 255 bytes. Payments of one group are processed one at a
	// time, in the order in which they were accepted.
	Group string
	// Priority orders the payments that are ready. It never reorders a group.
	Priority Priority
	// Delay keeps the payment back for up to ten years, counted from the submit.
	Delay time.Duration
	// Body holds any bytes, up to 1 MiB. It is a string so that no caller can
	// change a queued payment.
	Body string
	// Headers carry trace context and the like: any bytes, in up to 64 entries of
	// 16 KiB in all. They are copied on the way in and out.
	Headers map[string]string
	// NotBefore keeps the payment back until a time, up to ten years ahead. With a Delay,
	// both must have passed. A time in the past is no error, so unlike a Delay it is safe
	// to repeat in a retry. It comes back as the same instant, to the microsecond.
	NotBefore time.Time
}

// Validate returns the [ErrInvalid] that a submit of p would get, or nil.
func (p Payment) Validate() error {
	return cmp.Or(validateFields(&p, false), spec.CheckHeaders(p.Headers))
}

// checkNewName refuses a byte-order mark before an id or a group. With the mark, the first
// id of a file would differ from the same id read elsewhere, and be paid twice.
func checkNewName(field, name string, stored bool) error {
	if !stored && strings.HasPrefix(name, "\uFEFF") {
		return spec.Invalid(field + " begins with a byte-order mark (U+FEFF), as the first line of a file can; remove it")
	}
	return spec.CheckName(field, name)
}

// validateFields checks all but the headers. It is on the path of every submit, so it
// calls a check only for a field that is set and isn't plain ASCII. A stored payment is
// spared the rules that are newer than it may be, or that depend on the clock.
func validateFields(p *Payment, stored bool) error {
	if p.ID == "" || !spec.IsPlain(p.ID, spec.MaxNameBytes) {
		if err := checkNewName("ID", p.ID, stored); err != nil {
			return err
		}
	}
	if p.Amount <= 0 {
		return fmt.Errorf("%w: Amount is %d, and must be above 0", ErrInvalid, p.Amount)
	}
	if !spec.IsPlain(p.Currency, spec.MaxCurrencyBytes) {
		if err := spec.CheckText("Currency", p.Currency, spec.MaxCurrencyBytes); err != nil {
			return err
		}
	}
	if p.Group != "" && !spec.IsPlain(p.Group, spec.MaxNameBytes) {
		if err := checkNewName("Group", p.Group, stored); err != nil {
			return err
		}
	}
	if p.Priority != PriorityNormal || p.Delay != 0 {
		if err := cmp.Or(p.Priority.check(), spec.CheckDuration("Delay", p.Delay)); err != nil {
			return err
		}
	}
	if !p.NotBefore.IsZero() && !stored && time.Until(p.NotBefore) > spec.MaxDuration {
		return fmt.Errorf("%w: NotBefore is %v, and must be at most 10 years (87600h) ahead", ErrInvalid, p.NotBefore.Round(0))
	}
	return spec.CheckBody(p.Body)
}

// Message is one delivery of a payment.
type Message struct {
	Payment
	// Receipt is needed to ack, nack or renew this delivery, and works while its lease is live.
	Receipt Receipt
	// Deliveries is the number of attempts, this one included. Postponed attempts
	// don't count, and a redrive starts the count again.
	Deliveries int
	// Redelivered says that a consumer may have seen the payment before. It is
	// false on a first delivery, except after a journal's crash.
	Redelivered bool
	// SubmittedAt is when the queue accepted the payment.
	SubmittedAt time.Time
	// Deadline is when the lease ends: on the caller's clock, and never later than
	// the real deadline.
	Deadline time.Time
}

// Receipt stands for one delivery of one payment, and is good only while that
// delivery's lease is live. It is opaque and comparable, and its text is safe
// in a URL. The zero Receipt is always stale.
type Receipt spec.Receipt

// ParseReceipt reads the result of [Receipt.String]. Other text gets [ErrInvalid].
func ParseReceipt(s string) (Receipt, error) {
	r, err := spec.ParseReceipt(s)
	return Receipt(r), err
}

// Generation is a fencing token. It fits an int64, and rises strictly over the
// deliveries of one payment and over all the deliveries of one group.
func (r Receipt) Generation() uint64 { return spec.Receipt(r).Generation() }

// String returns the text that [ParseReceipt] reads.
func (r Receipt) String() string { return spec.Receipt(r).String() }

// MarshalText returns the same text as [Receipt.String].
func (r Receipt) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// UnmarshalText reads text as [ParseReceipt] does.
func (r *Receipt) UnmarshalText(text []byte) error {
	parsed, err := ParseReceipt(string(text))
	if err == nil {
		*r = parsed
	}
	return err
}

// Status describes a payment. A finished one shows only its ID and State, unless it was
// completed by [Queue.AckResult] or [Queue.Resolve]. Then it also shows Result, FinishedAt,
// Amount, Currency, Group, Deliveries and SubmittedAt.
type Status struct {
	Payment
	State State
	// Deliveries is the number of attempts so far, counted as in [Message].
	Deliveries int
	// Delivered says that a consumer may have seen the payment. It is false until
	// the first delivery, except after a journal's crash.
	Delivered bool
	// SubmittedAt is when the queue accepted the payment.
	SubmittedAt time.Time
	// VisibleAt is when its lease or delay ends, and zero if neither is running.
	VisibleAt time.Time
	// DiedAt is when it became a dead letter, and zero if it isn't one.
	DiedAt time.Time
	// Owner is the name that the live lease was taken under; see [WithOwner].
	Owner string
	// Reason says why the last attempt failed. It is [ReasonExpired] if the lease ran out.
	Reason string
	// Result is what AckResult or Resolve was given.
	Result string
	// FinishedAt is when one of those two completed the payment, and zero otherwise.
	FinishedAt time.Time
}

// ReasonExpired is the [Status].Reason of a payment whose lease ran out.
const ReasonExpired = "lease expired"

// Stats counts a queue's payments. It is exact on a quiet queue.
type Stats struct {
	// The unfinished payments in each state.
	Ready, Delayed, Blocked, InFlight, Dead int
	// Remembered counts the finished ids that the queue still refuses.
	Remembered int
	// OldestReady is the longest that a ready payment has been ready.
	OldestReady time.Duration

	// Submits that were accepted, or refused as repeats. Like the counters below,
	// they start at zero in New or Open.
	Submitted, Duplicates, Conflicts uint64
	// Leases that were taken, and those that ended by an ack, by running out and by Nack.
	Delivered, Acked, Expired, Nacked uint64
	// Payments that died, and calls that got ErrStaleReceipt. An expiry or a nack that
	// makes a dead letter counts as DeadLettered too.
	DeadLettered, StaleReceipts uint64

	// PausedUntil is when the present pause ends, and zero while the queue runs.
	PausedUntil time.Time
}

// Priority orders ready payments: no receive takes a lower one while a higher
// one is ready. Its text is "low", "normal" or "high".
type Priority int8

// The priorities.
const (
	PriorityLow    Priority = -1
	PriorityNormal Priority = 0
	PriorityHigh   Priority = 1
)

const priorityCount = 3

var priorityNames = [priorityCount]string{"low", "normal", "high"}

// rank numbers the priorities from zero, lowest first, for use as an index.
func (p Priority) rank() int { return int(p) - int(PriorityLow) }

func (p Priority) check() error {
	if p < PriorityLow || p > PriorityHigh {
		return fmt.Errorf("%w: Priority is %d, and must be from -1 to 1", ErrInvalid, int8(p))
	}
	return nil
}

// String returns the priority's text, or its number if it is unknown.
func (p Priority) String() string {
	if p.check() != nil {
		return fmt.Sprintf("Priority(%d)", int8(p))
	}
	return priorityNames[p.rank()]
}

// MarshalText returns the priority's text, or [ErrInvalid] if it is unknown.
func (p Priority) MarshalText() ([]byte, error) {
	if err := p.check(); err != nil {
		return nil, err
	}
	return []byte(p.String()), nil
}

// UnmarshalText reads a priority's text. Any other gets [ErrInvalid].
func (p *Priority) UnmarshalText(text []byte) error {
	i, err := indexOfName("Priority", priorityNames[:], text)
	if err == nil {
		*p = PriorityLow + Priority(i)
	}
	return err
}

// State is where a payment stands. Completed and canceled payments are
// finished. All others, dead ones included, are unfinished.
type State uint8

// The states, with their texts.
const (
	StateReady     State = iota + 1 // "ready": a receive can take it
	StateDelayed                    // "delayed": waiting for its Delay, NotBefore or backoff to end
	StateBlocked                    // "blocked": behind an earlier payment of its group
	StateInFlight                   // "in_flight": leased to a consumer
	StateDead                       // "dead": rejected, or out of deliveries
	StateCompleted                  // "completed": acknowledged or resolved
	StateCanceled                   // "canceled"
)

var stateNames = [...]string{"ready", "delayed", "blocked", "in_flight", "dead", "completed", "canceled"}

func (s State) unfinished() bool { return s >= StateReady && s <= StateDead }

func (s State) finished() bool { return s == StateCompleted || s == StateCanceled }

// String returns the state's text, or its number if it is unknown.
func (s State) String() string {
	if !s.unfinished() && !s.finished() {
		return fmt.Sprintf("State(%d)", uint8(s))
	}
	return stateNames[s-StateReady]
}

// MarshalText returns the state's text, or [ErrInvalid] if it is unknown.
func (s State) MarshalText() ([]byte, error) {
	if !s.unfinished() && !s.finished() {
		return nil, fmt.Errorf("%w: State is %d, and must be from 1 to %d", ErrInvalid, uint8(s), len(stateNames))
	}
	return []byte(s.String()), nil
}

// UnmarshalText reads a state's text. Any other gets [ErrInvalid].
func (s *State) UnmarshalText(text []byte) error {
	i, err := indexOfName("State", stateNames[:], text)
	if err == nil {
		*s = StateReady + State(i)
	}
	return err
}

func indexOfName(field string, names []string, text []byte) (int, error) {
	i := slices.Index(names, string(text))
	if i < 0 {
		return 0, fmt.Errorf("%w: %s is %.32q, and must be one of %s", ErrInvalid, field, text, strings.Join(names, ", "))
	}
	return i, nil
}
