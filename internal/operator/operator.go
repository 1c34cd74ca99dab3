// Package operator holds what a person on call does with a queue: looking at payments a page
// at a time, sorting dead letters by reason, and changing many payments after a preview.
// Package admin serves it over HTTP, and the payq command is a client of that API.
package operator

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/payq/payq"
)

// Queue has the methods that an Operator needs. Package admin lists them again, because its
// documentation can't show the methods of an internal type.
type Queue interface {
	Stats(ctx context.Context) (payq.Stats, error)
	Lookup(ctx context.Context, id string) (payq.Status, error)
	List(ctx context.Context, state payq.State) iter.Seq2[payq.Status, error]
	ListGroup(ctx context.Context, group string) iter.Seq2[payq.Status, error]
	Redrive(ctx context.Context, id string) error
	Resolve(ctx context.Context, id, result string) error
	Cancel(ctx context.Context, id string) (payq.Status, error)
	CancelGroup(ctx context.Context, group string) (int, error)
	Pause(ctx context.Context, d time.Duration) error
	Resume(ctx context.Context) error
}

// DefaultKeyLifetime is how long a provider is taken to remember an idempotency key, unless the user says.
const DefaultKeyLifetime = 24 * time.Hour

// Operator works on one queue for one person. All of its fields but Name are required.
//
// Its methods trim white space from ids and groups. No valid one has any at its ends, and
// a pasted one often does.
type Operator struct {
	Queue       Queue
	Name        string
	KeyLifetime time.Duration // how long the provider remembers an idempotency key
	Logger      *slog.Logger  // gets a line for each change
}

// Stats counts the queue's payments.
func (o Operator) Stats(ctx context.Context) (Stats, error) {
	s, err := o.Queue.Stats(ctx)
	return Stats{
		Name: o.Name, KeyLifetime: Duration(o.KeyLifetime),
		Ready: s.Ready, Delayed: s.Delayed, Blocked: s.Blocked, InFlight: s.InFlight, Dead: s.Dead,
		Remembered: s.Remembered, OldestReady: Duration(s.OldestReady), PausedUntil: s.PausedUntil.UTC(),
		Submitted: s.Submitted, Duplicates: s.Duplicates, Conflicts: s.Conflicts,
		Delivered: s.Delivered, Acked: s.Acked, Expired: s.Expired, Nacked: s.Nacked,
		DeadLettered: s.DeadLettered, StaleReceipts: s.StaleReceipts,
	}, err
}

// summarize drops a status's contents, and judges its idempotency key as of now.
func (o Operator) summarize(s payq.Status, now time.Time) Payment {
	// The queue doesn't record the first delivery, so this takes the earliest time that it could have had.
	firstDue := s.SubmittedAt.Add(s.Delay)
	if s.NotBefore.After(firstDue) {
		firstDue = s.NotBefore
	}
	mayBePaid := s.Delivered && s.State != payq.StateCompleted && s.State != payq.StateCanceled
	return Payment{
		ID: s.ID, State: s.State, Amount: s.Amount, Currency: s.Currency, Group: s.Group, Priority: s.Priority,
		Deliveries: s.Deliveries, Owner: s.Owner, Reason: s.Reason,
		SubmittedAt: s.SubmittedAt.UTC(), VisibleAt: s.VisibleAt.UTC(), DiedAt: s.DiedAt.UTC(), FinishedAt: s.FinishedAt.UTC(),
		MayBePaid: mayBePaid, KeyExpired: mayBePaid && now.Sub(firstDue) > o.KeyLifetime,
		Salvaged: mayBePaid && strings.HasPrefix(s.Reason, "salvaged:"),
	}
}

// each visits the payments of a listing.
func (o Operator) each(statuses iter.Seq2[payq.Status, error], visit func(Payment)) error {
	now := time.Now()
	for s, err := range statuses {
		if err != nil {
			return err
		}
		visit(o.summarize(s, now))
	}
	return nil
}

// Show describes one payment, with its contents if the caller may see them.
func (o Operator) Show(ctx context.Context, id string, withContents bool) (Detail, error) {
	s, err := o.Queue.Lookup(ctx, strings.TrimSpace(id))
	if err != nil {
		return Detail{}, err
	}
	d := Detail{Payment: o.summarize(s, time.Now())}
	if withContents {
		d.Contents = &Contents{Body: Bytes(s.Body), Result: Bytes(s.Result)}
		for _, name := range slices.Sorted(maps.Keys(s.Headers)) {
			d.Contents.Headers = append(d.Contents.Headers, Header{Bytes(name), Bytes(s.Headers[name])})
		}
	}
	var stats payq.Stats
	switch s.State {
	case payq.StateReady:
		stats, err = o.Queue.Stats(ctx)
	case payq.StateBlocked:
		d.BlockedBy, err = o.firstOther(ctx, d.Payment)
	}
	d.Why = why(d, stats.PausedUntil)
	if d.Salvaged {
		d.Why += " It was salvaged from a damaged journal, so it or another payment of its group may already have been paid or canceled." +
			" Check the provider's records and your own before you let it be delivered."
	}
	return d, err
}

// firstOther returns the first payment of p's group that isn't p, or nil.
func (o Operator) firstOther(ctx context.Context, p Payment) (*Payment, error) {
	for s, err := range o.Queue.ListGroup(ctx, p.Group) {
		if err != nil {
			return nil, err
		}
		if s.ID != p.ID {
			other := o.summarize(s, time.Now())
			return &other, nil
		}
	}
	return nil, nil
}

// isHead reports whether a payment is the first of a group, so that finishing it releases the next.
func (p Payment) isHead() bool { return p.Group != "" && p.State != payq.StateBlocked }

func why(d Detail, pausedUntil time.Time) string {
	switch d.State {
	case payq.StateReady:
		if !pausedUntil.IsZero() {
			return "It is ready, but the queue is paused until " + FormatTime(pausedUntil) + "."
		}
		return "It is ready, and is waiting for a worker to take it."
	case payq.StateDelayed:
		if d.MayBePaid {
			return "An earlier attempt didn't finish it. It will be tried again at " + FormatTime(d.VisibleAt) + "."
		}
		return "It is scheduled for " + FormatTime(d.VisibleAt) + "."
	case payq.StateBlocked:
		head := d.BlockedBy
		if head == nil || head.State == payq.StateBlocked {
			return "It was waiting for an earlier payment of its group, which has just finished."
		}
		text := fmt.Sprintf("Its group is processed in order, and the first payment, %s, is %s.", Safe(head.ID), StateName(head.State))
		if head.State == payq.StateDead {
			text += " Nothing in the group moves until that one is redriven, resolved or canceled."
		}
		return text
	case payq.StateInFlight:
		return fmt.Sprintf("It is leased to %s until %s. If the lease runs out, the attempt counts as failed.",
			cmp.Or(Safe(d.Owner), "a worker that gave no name"), FormatTime(d.VisibleAt))
	case payq.StateDead:
		return "It became a dead letter at " + FormatTime(d.DiedAt) + ", and stays one until it is redriven, resolved or canceled."
	case payq.StateCanceled:
		return "It was canceled, and won't be delivered again. Its id stays used."
	default:
		return "It is completed. Its id stays used."
	}
}

// StateName returns a state's name as it stands in a sentence.
func StateName(s payq.State) string { return strings.ReplaceAll(s.String(), "_", " ") }

// Resolve completes a dead letter that the provider did pay.
func (o Operator) Resolve(ctx context.Context, r ResolveRequest) error {
	id := strings.TrimSpace(r.ID)
	return o.logged(ctx, o.Queue.Resolve(ctx, id, string(r.Result)), "resolve", slog.String("id", Safe(id)))
}

// Pause stops deliveries for a time.
func (o Operator) Pause(ctx context.Context, r PauseRequest) error {
	return o.logged(ctx, o.Queue.Pause(ctx, time.Duration(r.Duration)), "pause", slog.String("duration", r.Duration.String()))
}

// Resume ends a pause.
func (o Operator) Resume(ctx context.Context) error {
	return o.logged(ctx, o.Queue.Resume(ctx), "resume")
}

// logged logs a change that was made or may have been, and returns its error.
func (o Operator) logged(ctx context.Context, err error, action Action, attrs ...slog.Attr) error {
	message := "payq admin: " + string(action)
	if err == nil {
		o.Logger.LogAttrs(ctx, slog.LevelInfo, message, attrs...)
	} else if !refused(err) {
		o.Logger.LogAttrs(ctx, slog.LevelError, message+" failed, and may have taken effect", append(attrs, slog.String("error", SafeError(err)))...)
	}
	return err
}
