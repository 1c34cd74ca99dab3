package worker

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// handlerContext is the context of one handler call. Creating a standard context
// with a deadline and a cause takes longer than a submit, receive and ack on an
// in-memory queue. So this type creates one only when the handler first uses its
// context, and then forwards every method to it. Forwarding Value is what makes
// context.Cause and derived contexts work.
//
// It is never reused, because a handler may keep it.
type handlerContext struct {
	pool     *pool
	deadline time.Time
	returned atomic.Bool
	once     sync.Once
	built    atomic.Pointer[builtContext]
}

type builtContext struct {
	context.Context
	cancel context.CancelCauseFunc
}

func (c *handlerContext) Deadline() (time.Time, bool) { return c.deadline, true }
func (c *handlerContext) Done() <-chan struct{}       { return c.build().Done() }
func (c *handlerContext) Err() error                  { return c.build().Err() }
func (c *handlerContext) Value(key any) any           { return c.build().Value(key) }

// String keeps a handler that prints its context from reading the pool's fields.
func (c *handlerContext) String() string { return "worker handler context" }

func (c *handlerContext) build() *builtContext {
	c.once.Do(func() {
		parent, cancel := context.WithCancelCause(c.pool.handling)
		ctx, stopTimer := context.WithDeadline(parent, c.deadline)
		c.built.Store(&builtContext{ctx, func(cause error) {
			cancel(cause)
			stopTimer()
		}})
		// This stores built and then loads returned, and end does the reverse. So if
		// they race, at least one of them cancels the context.
		if c.returned.Load() {
			cancel(nil)
		}
	})
	return c.built.Load()
}

// end cancels the context because its handler has returned.
func (c *handlerContext) end() {
	c.returned.Store(true)
	if built := c.built.Load(); built != nil {
		built.cancel(nil)
	}
}

// withoutDeadline hides a context's deadline, but still ends with it. A
// rate.Limiter fails at once if it sees a deadline before its next token.
type withoutDeadline struct{ context.Context }

func (withoutDeadline) Deadline() (time.Time, bool) { return time.Time{}, false }
