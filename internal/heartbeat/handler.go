package heartbeat

// This file lets a handler of the library's own, such as postgres's Transactional,
// tell worker.Run things that a user's handler has no need to.

import "context"

// Clock is the timer of a worker's Timeout. A handler's context holds one under [ClockKey].
type Clock interface {
	// OffClock is the function of the same name, for the handler that this clock times.
	OffClock(ctx context.Context, wait func(context.Context) error) (context.Context, error)
}

// ClockKey is the context key of a [Clock].
type ClockKey struct{}

// OffClock calls wait without counting its time against the worker's Timeout, because
// what it waits for, such as a connection, is no fault of the payment's. The context
// that wait gets has no Timeout, but still ends when the lease is lost or the worker
// gives up its handlers. The returned context replaces ctx for the rest of the handler.
//
// Outside a worker, and where the user has given ctx an earlier deadline, it only calls wait.
func OffClock(ctx context.Context, wait func(context.Context) error) (context.Context, error) {
	if clock, ok := ctx.Value(ClockKey{}).(Clock); ok {
		return clock.OffClock(ctx, wait)
	}
	return ctx, wait(ctx)
}

// Fatal marks a handler's error as one that every payment would get, because of how the
// program is set up. worker.Run postpones the payment, stops, and returns err.
func Fatal(err error) error { return FatalError{err} }

// FatalError is the result of [Fatal].
type FatalError struct{ Err error }

func (e FatalError) Error() string { return e.Err.Error() }
func (e FatalError) Unwrap() error { return e.Err }
