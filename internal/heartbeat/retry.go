package heartbeat

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/payq/payq"
)

// The pauses between calls to a queue that is unavailable: short at first,
// because most outages are one lost connection.
const (
	firstPause   = 20 * time.Millisecond
	longestPause = 2 * time.Second
)

// Backoff returns the pause after the given failure, counted from 1: a random
// point in the upper half of base·2^(failures-1), or of limit where that is less.
// It is at least a nanosecond, whatever the arguments.
func Backoff(base, limit time.Duration, failures int) time.Duration {
	base, limit = max(base, 1), max(limit, 1)
	doublings := max(failures, 1) - 1
	ceiling := limit
	if base <= limit>>doublings { // shifting the limit down can't overflow
		ceiling = base << doublings
	}
	return ceiling - rand.N(ceiling/2+1)
}

// Retry takes the result of a first call, and repeats the call for as long as
// the result is ErrUnavailable and ctx is alive. It returns the last result.
func Retry(ctx context.Context, err error, call func() error) error {
	for failures := 1; errors.Is(err, payq.ErrUnavailable); failures++ {
		if alive := Pause(ctx, failures); !alive {
			break
		}
		err = call()
	}
	return err
}

// Pause waits after the given failure, counted from 1, and reports whether ctx is still alive.
func Pause(ctx context.Context, failures int) bool {
	return Sleep(ctx.Done(), Backoff(firstPause, longestPause, failures))
}

// IsFinal reports whether err says that the queue will never work again.
func IsFinal(err error) bool {
	return errors.Is(err, payq.ErrClosed) || errors.Is(err, payq.ErrStorage)
}

// Sleep waits for d, and reports whether stop is still open afterwards.
func Sleep(stop <-chan struct{}, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-stop:
	case <-timer.C:
	}
	select {
	case <-stop:
		return false
	default:
		return true
	}
}
