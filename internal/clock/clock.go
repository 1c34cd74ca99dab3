// Package clock tells a queue the time, as a plain integer.
package clock

import (
	"math"
	"time"
)

// An Instant is a time in nanoseconds since 1970, as a Clock tells it.
type Instant int64

// Never is later than every time that a Clock tells.
const Never Instant = math.MaxInt64

// Add returns the instant d after t.
func (t Instant) Add(d time.Duration) Instant { return t + Instant(d) }

// A Clock reads the wall clock once, and from then on follows the monotonic clock.
// So a step of the wall clock moves no deadline, an Instant is still meaningful in
// a journal, and a reading costs half of what time.Now does.
type Clock struct {
	base  time.Time
	start Instant
}

// New returns a clock that starts at the present wall time.
func New() Clock {
	base := time.Now()
	return Clock{base, Instant(base.UnixNano())}
}

// Now returns the present instant.
func (c *Clock) Now() Instant { return c.start.Add(time.Since(c.base)) }

// Time converts an instant for callers. The result has a monotonic reading, unless
// the instant is from before the clock started, as one from a journal can be.
func (c *Clock) Time(t Instant) time.Time {
	if t < c.start {
		return time.Unix(0, int64(t))
	}
	return c.base.Add(time.Duration(t - c.start))
}
