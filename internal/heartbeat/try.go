package heartbeat

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/payq/payq"
)

// The limits of a first try's timeout. Below the lower one, a busy server would be
// mistaken for a silent connection.
const (
	shortestTry = 250 * time.Millisecond
	longestTry  = 2 * time.Second
)

// TryTimeout returns the timeout for try number n, counted from 1, of a call that
// must succeed within a lease. A connection can fall silent without an error, so the
// first try leaves most of the lease for others. Later ones get up to five times as
// long, so that a server which is only slow can still answer.
func TryTimeout(lease time.Duration, n int) time.Duration {
	return min(max(lease/6, shortestTry), longestTry) * time.Duration(min(n, 5))
}

// Try makes a call with a timeout. If that timeout, and not ctx, ends the call, the
// error is ErrUnavailable: the outcome is unknown, and another try may work.
func Try(ctx context.Context, timeout time.Duration, call func(context.Context) error) error {
	bounded, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err := call(bounded)
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		return fmt.Errorf("%w: no answer within %v", payq.ErrUnavailable, timeout)
	}
	return err
}

// Persist repeats a call, each time with its [TryTimeout], for as long as the result
// is ErrUnavailable and ctx is alive. It returns the last result.
func Persist(ctx context.Context, lease time.Duration, call func(context.Context) error) error {
	tries := 0
	try := func() error {
		tries++
		return Try(ctx, TryTimeout(lease, tries), call)
	}
	return Retry(ctx, try(), try)
}
