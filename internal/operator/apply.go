package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/spec"
)

const (
	stepSize = 500
	// concurrency is how many payments are changed at once, so that a journal shares its fsyncs among them.
	concurrency = 32
)

var errStalePlan = fmt.Errorf("%w: the selection now has payments that the preview didn't show, so nothing was changed; preview it again", payq.ErrWrongState)

// refused reports whether the queue turned a call down, and so certainly changed nothing.
func refused(err error) bool {
	return errors.Is(err, payq.ErrWrongState) || errors.Is(err, payq.ErrNotFound) || errors.Is(err, payq.ErrInvalid) || errors.Is(err, payq.ErrClosed)
}

func (o *Operator) preparePlan(plan *Plan) error {
	if plan.Count <= 0 {
		return spec.Invalid("the plan is empty: send the plan of a preview that found payments to change")
	}
	return o.prepare(&plan.Change)
}

// stillSelected returns the ids of a plan's payments that can still be changed, and counts those that may be paid.
//
// The cutoff keeps out what died or was submitted after the preview. An import or a tie on the
// clock can put a new payment before the cutoff, which the count and the digest then reveal.
func (o Operator) stillSelected(ctx context.Context, plan Plan) (ids []string, mayBePaid int, err error) {
	if len(plan.IDs) > 0 {
		return plan.IDs, 0, nil
	}
	var found Plan
	grown := false
	err = o.eachSelected(ctx, plan.Change, func(p Payment) {
		if plan.cancelsGroup() {
			grown = grown || p.SubmittedAt.After(plan.Cutoff) // CancelGroup can't leave a payment out
		} else if changedAt(p).After(plan.Cutoff) || plan.obstacle(p) != "" {
			return
		}
		found.include(p)
		if !plan.needsForce(p) {
			ids = append(ids, p.ID)
		}
		if p.MayBePaid {
			mayBePaid++
		}
	})
	if err == nil && (grown || found.Count > plan.Count || found.Count == plan.Count && found.Digest != plan.Digest) {
		err = errStalePlan
	}
	return ids, mayBePaid, err
}

// Steps splits a plan, with one listing of the queue. A caller who applies the steps one by one
// can show progress, and knows exactly what was changed if it stops between two of them.
func (o Operator) Steps(ctx context.Context, plan Plan) (Steps, error) {
	if err := o.preparePlan(&plan); err != nil {
		return Steps{}, err
	}
	if plan.Group != "" || plan.Action == Cancel && !plan.OnlyDead { // the order within a group matters
		return Steps{[]Plan{plan}}, nil
	}
	ids, _, err := o.stillSelected(ctx, plan)
	if err != nil {
		return Steps{}, err
	}
	steps := []Plan{}
	for chunk := range slices.Chunk(ids, stepSize) {
		plan.All, plan.IDs, plan.Count, plan.Digest = false, chunk, len(chunk), 0
		steps = append(steps, plan)
	}
	return Steps{steps}, nil
}

// Apply changes those of a plan's payments that still match. It stops at the first failure, or
// when ctx ends. The outcome is exact then too, because the changes under way are left to finish.
func (o Operator) Apply(ctx context.Context, plan Plan) (Outcome, error) {
	if err := o.preparePlan(&plan); err != nil {
		return Outcome{}, err
	}
	ids, mayBePaid, err := o.stillSelected(ctx, plan)
	if err != nil || len(ids) == 0 {
		return Outcome{}, err
	}
	if plan.cancelsGroup() {
		n, err := o.Queue.CancelGroup(context.WithoutCancel(ctx), plan.Group)
		err = o.logged(ctx, err, "cancel group", slog.String("group", Safe(plan.Group)), slog.String("head", Safe(ids[0])),
			slog.Int("payments", n), slog.Int("may_be_paid", mayBePaid))
		switch {
		case err == nil:
			return Outcome{Changed: n, MayBePaid: mayBePaid}, nil
		case refused(err):
			return Outcome{}, err
		}
		return Outcome{Unknown: len(ids)}, err
	}
	// The heads of groups are canceled last. Canceling one first would let a worker take the
	// payment behind it, which may be selected too.
	r := run{Operator: o, plan: plan, deferHeads: plan.Action == Cancel && !plan.OnlyDead}
	r.changeAll(ctx, ids)
	r.deferHeads = false
	r.changeAll(ctx, r.heads)
	return r.outcome, r.err
}

// A run is one call of Apply.
type run struct {
	Operator
	plan       Plan
	deferHeads bool

	mu      sync.Mutex // guards the fields below
	heads   []string
	outcome Outcome
	err     error
}

func (r *run) changeAll(ctx context.Context, ids []string) {
	next := func() (id string, ok bool) {
		r.mu.Lock()
		defer r.mu.Unlock()
		if len(ids) == 0 {
			return "", false
		}
		id, ids = ids[0], ids[1:]
		r.err = cmp.Or(r.err, ctx.Err())
		return id, r.err == nil
	}
	var workers sync.WaitGroup
	for range min(concurrency, len(ids)) {
		workers.Go(func() {
			for id, ok := next(); ok; id, ok = next() {
				r.change(ctx, id)
			}
		})
	}
	workers.Wait()
}

// change looks at a payment once more, since a long run gives others time to change it, and then changes it.
func (r *run) change(ctx context.Context, id string) {
	p, err := r.lookup(ctx, id)
	why := r.plan.mismatch(p)
	deferred := r.deferHeads && p.Group != "" && p.State != payq.StateBlocked
	attempted := err == nil && why == "" && !deferred
	if attempted {
		err = r.call(context.WithoutCancel(ctx), &p)
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case errors.Is(err, payq.ErrWrongState), errors.Is(err, payq.ErrNotFound):
		r.outcome.Skipped.add(id, whyChanged)
	case err != nil:
		r.err = cmp.Or(r.err, err)
		if attempted && !refused(err) {
			r.outcome.Unknown++
		}
	case why != "":
		r.outcome.Skipped.add(id, why)
	case deferred:
		r.heads = append(r.heads, id)
	default:
		r.outcome.Changed++
		if r.plan.Action == Cancel && p.MayBePaid {
			r.outcome.MayBePaid++
		}
	}
}

// call makes the change and logs it. A cancel brings p.MayBePaid up to date.
func (r *run) call(ctx context.Context, p *Payment) error {
	id := slog.String("id", Safe(p.ID))
	if r.plan.Action == Redrive {
		return r.logged(ctx, r.Queue.Redrive(ctx, p.ID), Redrive, id,
			slog.Bool("forced", p.KeyExpired), slog.String("key_lifetime", r.KeyLifetime.String()))
	}
	before, err := r.Queue.Cancel(ctx, p.ID)
	p.MayBePaid = p.MayBePaid || before.Delivered
	return r.logged(ctx, err, Cancel, id, slog.Bool("may_be_paid", p.MayBePaid))
}

const whyChanged = "it has changed since the preview"

// mismatch says why a plan no longer covers a payment, and is empty if it does.
func (plan Plan) mismatch(p Payment) string {
	switch why := plan.obstacle(p); {
	case why != "":
		return why
	case changedAt(p).After(plan.Cutoff), plan.OnlyDead && p.State != payq.StateDead, !plan.matches(p):
		return whyChanged
	case plan.needsForce(p):
		return "the provider may have forgotten its idempotency key"
	}
	return ""
}
