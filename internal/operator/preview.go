package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"slices"
	"strings"
	"time"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/spec"
)

const (
	sampleSize   = 10
	maxExplained = 20

	whyUnknown = "the queue doesn't know this id"
)

// prepare checks and tidies a change, and takes its key lifetime.
func (o *Operator) prepare(c *Change) error {
	ways := 0
	for _, used := range []bool{len(c.IDs) > 0, c.Group != "", c.All || c.Filter != Filter{} && len(c.IDs) == 0} {
		if used {
			ways++
		}
	}
	switch {
	case c.Action != Redrive && c.Action != Cancel:
		return spec.Invalid(fmt.Sprintf("action is %.32q, and must be redrive or cancel", c.Action))
	case ways != 1:
		return spec.Invalid("select payments in exactly one way: by ids, by group, or dead letters by a filter or all of them")
	case len(c.IDs) > MaxIDs:
		return spec.Invalid(fmt.Sprintf("there are %d ids, and the limit is %d", len(c.IDs), MaxIDs))
	}
	err := spec.CheckDuration("the key lifetime", time.Duration(c.KeyLifetime))
	if c.Group != "" {
		c.Group = strings.TrimSpace(c.Group)
		err = cmp.Or(err, spec.CheckName("Group", c.Group))
	}
	c.IDs = slices.Clone(c.IDs)
	for i, id := range c.IDs {
		c.IDs[i] = strings.TrimSpace(id)
		err = cmp.Or(err, spec.CheckName("ID", c.IDs[i]))
	}
	slices.Sort(c.IDs)
	c.IDs = slices.Compact(c.IDs)
	o.KeyLifetime = cmp.Or(time.Duration(c.KeyLifetime), o.KeyLifetime)
	c.KeyLifetime = Duration(o.KeyLifetime)
	return err
}

func (c Change) cancelsGroup() bool { return c.Action == Cancel && c.Group != "" }

// needsForce reports whether a payment is held back because a redrive could charge it twice.
func (c Change) needsForce(p Payment) bool { return c.Action == Redrive && p.KeyExpired && !c.Force }

// obstacle says why a payment's state forbids the action, and is empty if it doesn't.
func (c Change) obstacle(p Payment) string {
	switch {
	case p.State == 0:
		return whyUnknown
	case p.State == payq.StateDead, c.Action == Cancel && p.State < payq.StateInFlight:
		return ""
	}
	return "it is " + StateName(p.State)
}

// changedAt is when a payment died or, if it isn't dead, when it was submitted.
func changedAt(p Payment) time.Time {
	if p.State == payq.StateDead {
		return p.DiedAt
	}
	return p.SubmittedAt
}

// include adds a payment to the set that Count and Digest stand for, in any order.
func (plan *Plan) include(p Payment) {
	hash := fnv.New64a()
	hash.Write([]byte(p.ID))
	plan.Count++
	plan.Digest += hash.Sum64()
}

func (s *Skipped) add(id, why string) {
	if s.Count++; len(s.Examples) < maxExplained {
		s.Examples = append(s.Examples, Skip{id, why})
	}
}

// lookup returns a payment with no state if the id is unknown.
func (o Operator) lookup(ctx context.Context, id string) (Payment, error) {
	s, err := o.Queue.Lookup(ctx, id)
	if errors.Is(err, payq.ErrNotFound) {
		return Payment{ID: id}, nil
	}
	return o.summarize(s, time.Now()), err
}

// eachSelected visits the payments that a change selects, whether or not their state allows it.
func (o Operator) eachSelected(ctx context.Context, c Change, visit func(Payment)) error {
	for _, id := range c.IDs {
		p, err := o.lookup(ctx, id)
		if err != nil {
			return err
		}
		if c.matches(p) {
			visit(p)
		}
	}
	switch {
	case len(c.IDs) > 0:
		return nil
	case c.Group != "":
		return o.each(o.Queue.ListGroup(ctx, c.Group), func(p Payment) {
			if c.Action == Cancel || p.State != payq.StateBlocked {
				visit(p)
			}
		})
	}
	return o.each(o.Queue.List(ctx, payq.StateDead), func(p Payment) {
		if c.matches(p) {
			visit(p)
		}
	})
}

// Preview says what a change would do, and changes nothing. Its memory doesn't grow with the queue.
func (o Operator) Preview(ctx context.Context, c Change) (Preview, error) {
	if err := o.prepare(&c); err != nil {
		return Preview{}, err
	}
	v := Preview{Sample: []Payment{}, Plan: Plan{Change: c, OnlyDead: true}}
	plan := &v.Plan
	plan.IDs = nil // it gets only those that can be changed

	// A listing is not a snapshot: it can miss one new dead letter and show a later one. So a
	// first pass finds the cutoff, on the queue's own clock, and the second sees all up to it.
	err := o.eachSelected(ctx, c, func(p Payment) {
		if changedAt(p).After(plan.Cutoff) {
			plan.Cutoff = changedAt(p)
		}
	})
	if err != nil {
		return Preview{}, err
	}
	var groupErr error
	err = o.eachSelected(ctx, c, func(p Payment) {
		if why := c.obstacle(p); why != "" {
			v.Skipped.add(p.ID, why)
			if c.cancelsGroup() {
				groupErr = spec.WrongState("cancel its group", p.ID, p.State)
			}
			return
		}
		if changedAt(p).After(plan.Cutoff) {
			return
		}
		plan.include(p)
		if c.Action == Redrive && p.KeyExpired {
			v.KeyExpired.Add(p)
			v.KeyExpiredSample = appendSample(v.KeyExpiredSample, p.ID)
		}
		if c.needsForce(p) {
			return
		}
		v.add(p)
		if len(c.IDs) > 0 {
			plan.IDs = append(plan.IDs, p.ID)
		}
		if c.Action == Cancel && c.Group == "" && p.Group != "" && p.State != payq.StateBlocked && groupErr == nil {
			var next *Payment
			next, groupErr = o.firstOf(ctx, p.Group, func(id string) bool {
				_, selected := slices.BinarySearch(c.IDs, id)
				return id != p.ID && !selected
			})
			if next != nil {
				v.Releases++
				v.ReleasesSample = appendSample(v.ReleasesSample, p.Group)
			}
		}
	})
	if v.Total.Count == 0 {
		v.Plan = Plan{} // without its ids, a plan with a filter would select other payments
	}
	return v, cmp.Or(err, groupErr)
}

func (v *Preview) add(p Payment) {
	v.Total.Add(p)
	v.Plan.OnlyDead = v.Plan.OnlyDead && p.State == payq.StateDead
	if p.MayBePaid {
		v.MayBePaid++
	}
	v.Sample = appendSample(v.Sample, p)
}

func appendSample[T any](sample []T, item T) []T {
	if len(sample) == sampleSize {
		return sample
	}
	return append(sample, item)
}
