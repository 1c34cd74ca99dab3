package worker

import (
	"errors"
	"fmt"
	"time"

	"github.com/payq/payq/internal/heartbeat"
)

var (
	// ErrLeaseLost is the [context.Cause] of a handler's context when its lease was
	// refused or could not be renewed in time. Another worker may have the payment.
	ErrLeaseLost = errors.New("worker: lease lost")
	// ErrSettled is what a handler returns when it has settled the payment itself.
	ErrSettled = errors.New("worker: payment settled by its handler")
)

// Permanent marks a failure that no retry can mend. A handler that returns it,
// wrapped or not, makes its payment a dead letter at once. The result is never nil.
func Permanent(err error) error {
	return &instruction{verb: verbReject, err: err}
}

// RetryAfter marks a failure to be retried after d, in place of Config.Backoff's
// delay. The delivery counts towards MaxDeliveries. The result is never nil.
func RetryAfter(err error, d time.Duration) error {
	return &instruction{verb: verbNack, delay: d, err: err}
}

// Postpone is a handler's result that has the payment delivered again after d,
// without counting this delivery. It is for "not settled yet, ask later".
func Postpone(d time.Duration) error {
	return &instruction{verb: verbPostpone, delay: d}
}

// verb is the call that settles a payment.
type verb uint8

const (
	verbNone verb = iota
	verbAck
	verbNack
	verbPostpone
	verbReject
)

func (v verb) String() string {
	return [...]string{"none", "ack", "nack", "postpone", "reject"}[v]
}

// instruction is an error that says how to settle the payment.
type instruction struct {
	verb  verb
	delay time.Duration
	err   error
}

func (i *instruction) Unwrap() error { return i.err }

func (i *instruction) Error() string {
	switch {
	case i.err != nil:
		return i.err.Error()
	case i.verb == verbReject:
		return "rejected by the handler"
	case i.verb == verbNack:
		return fmt.Sprintf("retry after %v", i.delay)
	}
	return fmt.Sprintf("postponed for %v", i.delay)
}

// result is how a handler ended, and what is to be done about it.
type result struct {
	verb       verb
	delay      time.Duration
	useBackoff bool   // the delay is still to come from Config.Backoff
	reason     string // may quote the Body, so it goes to the queue and never to the log
	typeName   string // the type of the error or panic value, which is safe to log
	stack      string // of a panic or a Goexit
	fatal      error  // the reason why Run must stop, if the handler can never work
}

// resultOf interprets a handler's error. It calls that error's methods, so it
// can panic as the handler can.
func resultOf(err error) result {
	if err == nil {
		return result{verb: verbAck}
	}
	if errors.Is(err, ErrSettled) {
		return result{verb: verbNone}
	}
	var fatal heartbeat.FatalError
	if errors.As(err, &fatal) {
		return result{verb: verbPostpone, fatal: fatal.Err}
	}
	r := result{verb: verbNack, useBackoff: true, reason: err.Error(), typeName: fmt.Sprintf("%T", rootCause(err))}
	var i *instruction
	if errors.As(err, &i) {
		r.verb, r.delay, r.useBackoff = i.verb, i.delay, false
	}
	return r
}

// resultOfPanic interprets what recover returned, which is nil after a Goexit.
// It must run in the deferred call, while the handler's frames are on the stack.
func resultOfPanic(value any) result {
	r := result{verb: verbNack, useBackoff: true, stack: stackTrace(1)}
	if value == nil {
		r.reason, r.typeName = "the handler called runtime.Goexit", "runtime.Goexit"
	} else {
		r.reason, r.typeName = fmt.Sprintf("panic: %v", value), fmt.Sprintf("%T", value)
	}
	return r
}

func rootCause(err error) error {
	for inner := err; inner != nil; inner = errors.Unwrap(err) {
		err = inner
	}
	return err
}
