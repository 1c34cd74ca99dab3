package lock

import (
	"context"
	"sync/atomic"
	"time"
)

// leaseContext is a lock's context. A timer cancels it at the lease's deadline. But a
// timer can fire late, especially after the process was paused, and by then the lock
// may have a new holder. So Done, Err and Value compare the clock with the deadline first.
type leaseContext struct {
	context.Context
	end      context.CancelCauseFunc
	deadline atomic.Pointer[time.Time]
}

func newLeaseContext(values context.Context, deadline time.Time) *leaseContext {
	c := &leaseContext{}
	c.Context, c.end = context.WithCancelCause(context.WithoutCancel(values))
	c.extend(deadline)
	return c
}

func (c *leaseContext) Done() <-chan struct{} { return c.cancelIfExpired().Done() }
func (c *leaseContext) Err() error            { return c.cancelIfExpired().Err() }
func (c *leaseContext) Value(key any) any     { return c.cancelIfExpired().Value(key) } // for context.Cause

// String keeps a holder that prints its context from reading the fields.
func (c *leaseContext) String() string { return "lock context" }

func (c *leaseContext) cancelIfExpired() context.Context {
	if time.Until(*c.deadline.Load()) <= 0 {
		c.markLost()
	}
	return c.Context
}

func (c *leaseContext) extend(deadline time.Time) { c.deadline.Store(&deadline) }

func (c *leaseContext) markLost() { c.end(errLost) }

// release ends the context, with errLost as its cause if the lease ran out first.
func (c *leaseContext) release() {
	c.cancelIfExpired()
	c.end(nil) // only the first cause counts
}
