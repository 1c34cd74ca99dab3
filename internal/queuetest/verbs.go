package queuetest

import (
	"context"
	"slices"
	"time"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/backend"
)

// A Verb is one way to call a queue, with its arguments taken from a message.
//
// A new method of the queue gets an entry in this file. The suite then checks it
// against closed queues, ended contexts and bad arguments, the PostgreSQL tests
// against outages, and the journal's tests against slow and failed fsyncs.
type Verb struct {
	Name  string
	needs need
	Call  func(ctx context.Context, q backend.Queue, m payq.Message) error
}

// A Change is a verb that must be durable before it returns. It takes a payment
// from one state to another. From is 0 for a payment that is new.
type Change struct {
	Verb
	From, To payq.State
}

// Changes has one entry for each method that changes a payment durably.
var Changes = []Change{
	{submitVerbs[0], 0, payq.StateReady},
	{submitVerbs[1], 0, payq.StateReady},
	{ackVerb, payq.StateInFlight, payq.StateCompleted},
	{ackBatchVerb, payq.StateInFlight, payq.StateCompleted},
	{nackFor(long), payq.StateInFlight, payq.StateDelayed},
	{postponeFor(long), payq.StateInFlight, payq.StateDelayed},
	{rejectVerb, payq.StateInFlight, payq.StateDead},
	{redriveVerb, payq.StateDead, payq.StateReady},
	{cancelVerb, payq.StateBlocked, payq.StateCanceled},
	{cancelGroupVerb, payq.StateDead, payq.StateCanceled},
}

// Verbs calls every method but Close, each in a way that reaches the queue's storage.
var Verbs = slices.Concat(writingVerbs, readingVerbs)

func (v Verb) String() string { return v.Name }
func (v Verb) ownNeeds() need { return v.needs }

// supported leaves out the verbs that the backend lacks.
func (e *env) supported(verbs ...[]Verb) []Verb {
	return slices.DeleteFunc(slices.Concat(verbs...), func(v Verb) bool { return !e.meets(v.needs) })
}

func errorOf[T any](_ T, err error) error { return err }

var submitVerbs = []Verb{
	{"Submit", basic, func(ctx context.Context, q backend.Queue, m payq.Message) error { return q.Submit(ctx, m.Payment) }},
	{"SubmitBatch", basic, func(ctx context.Context, q backend.Queue, m payq.Message) error {
		return itemErrors(q.SubmitBatch(ctx, []payq.Payment{m.Payment}), 1)[0]
	}},
}

func receiveVerbs(opts ...payq.ReceiveOption) []Verb {
	return []Verb{
		{"Receive", basic, func(ctx context.Context, q backend.Queue, _ payq.Message) error {
			return errorOf(q.Receive(ctx, opts...))
		}},
		{"TryReceive", basic, func(ctx context.Context, q backend.Queue, _ payq.Message) error {
			return errorOf(q.TryReceive(ctx, opts...))
		}},
		{"ReceiveBatch", basic, func(ctx context.Context, q backend.Queue, _ payq.Message) error {
			return errorOf(q.ReceiveBatch(ctx, make([]payq.Message, 2), opts...))
		}},
	}
}

var (
	ackVerb      = Verb{"Ack", basic, func(ctx context.Context, q backend.Queue, m payq.Message) error { return q.Ack(ctx, m.ID, m.Receipt) }}
	ackBatchVerb = Verb{"AckBatch", basic, func(ctx context.Context, q backend.Queue, m payq.Message) error {
		return itemErrors(q.AckBatch(ctx, []payq.Message{m}), 1)[0]
	}}
	expireVerb = Verb{"ChangeVisibilityToZero", basic, func(ctx context.Context, q backend.Queue, m payq.Message) error {
		return q.ChangeVisibility(ctx, m.ID, m.Receipt, 0)
	}}
	nackVerb, postponeVerb = nackFor(0), postponeFor(0)
	rejectVerb             = Verb{"Reject", allVerbs, func(ctx context.Context, q backend.Queue, m payq.Message) error {
		return q.Reject(ctx, m.ID, m.Receipt, "declined")
	}}

	// endingVerbs end a lease.
	endingVerbs = []Verb{ackVerb, ackBatchVerb, expireVerb, nackVerb, postponeVerb, rejectVerb}
)

func nackFor(delay time.Duration) Verb {
	return Verb{"Nack", allVerbs, func(ctx context.Context, q backend.Queue, m payq.Message) error {
		return q.Nack(ctx, m.ID, m.Receipt, delay, "timeout")
	}}
}

func postponeFor(delay time.Duration) Verb {
	return Verb{"Postpone", allVerbs, func(ctx context.Context, q backend.Queue, m payq.Message) error {
		return q.Postpone(ctx, m.ID, m.Receipt, delay)
	}}
}

// receiptVerbs are all that take a receipt.
var receiptVerbs = append(slices.Clone(endingVerbs),
	Verb{"ChangeVisibility", basic, func(ctx context.Context, q backend.Queue, m payq.Message) error {
		return q.ChangeVisibility(ctx, m.ID, m.Receipt, 2*long)
	}})

var (
	redriveVerb = Verb{"Redrive", allVerbs, func(ctx context.Context, q backend.Queue, m payq.Message) error { return q.Redrive(ctx, m.ID) }}
	cancelVerb  = Verb{"Cancel", allVerbs, func(ctx context.Context, q backend.Queue, m payq.Message) error { return errorOf(q.Cancel(ctx, m.ID)) }}
	lookupVerb  = Verb{"Lookup", allVerbs, func(ctx context.Context, q backend.Queue, m payq.Message) error { return errorOf(q.Lookup(ctx, m.ID)) }}

	cancelGroupVerb = Verb{"CancelGroup", allVerbs, func(ctx context.Context, q backend.Queue, m payq.Message) error {
		return errorOf(q.CancelGroup(ctx, m.Group))
	}}

	// idVerbs take an id and no receipt.
	idVerbs = []Verb{redriveVerb, cancelVerb, lookupVerb}
)

// writingVerbs are refused by a closed queue.
var writingVerbs = slices.Concat(submitVerbs, receiveVerbs(), receiptVerbs, []Verb{
	redriveVerb,
	cancelVerb,
	cancelGroupVerb,
	{"WaitIdle", allVerbs, func(ctx context.Context, q backend.Queue, _ payq.Message) error { return q.WaitIdle(ctx) }},
})

// emptyBatchVerbs change nothing, but a closed queue refuses them too.
var emptyBatchVerbs = []Verb{
	{"SubmitBatchOfNone", basic, func(ctx context.Context, q backend.Queue, _ payq.Message) error { return q.SubmitBatch(ctx, nil) }},
	{"AckBatchOfNone", basic, func(ctx context.Context, q backend.Queue, _ payq.Message) error { return q.AckBatch(ctx, nil) }},
}

// readingVerbs still answer on a closed queue.
var readingVerbs = []Verb{
	lookupVerb,
	{"Stats", allVerbs, func(ctx context.Context, q backend.Queue, _ payq.Message) error { return errorOf(q.Stats(ctx)) }},
	{"List", allVerbs, func(ctx context.Context, q backend.Queue, _ payq.Message) error {
		return listError(ctx, q, payq.StateReady)
	}},
}

// listError returns the error that ends a listing.
func listError(ctx context.Context, q backend.Queue, state payq.State) (last error) {
	for _, err := range q.List(ctx, state) {
		last = err
	}
	return last
}

func endedContext() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}
