package worker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/payq/payq"
)

// Every waiting slot meets the same outage, so it is reported only this often.
const outageInterval = 10 * time.Second

// logger writes all of the package's records. Of a payment it logs the id and the
// delivery count. Of a handler's error or panic it logs the type and never the
// text: that may hold the Body in any encoding, so no filter could make it safe.
type logger struct {
	ctx context.Context
	out *slog.Logger

	mu         sync.Mutex
	lastOutage time.Time
}

// write survives a panic of the user's slog.Handler, which it has no way to log.
func (l *logger) write(level slog.Level, text string, attrs ...slog.Attr) {
	defer func() { _ = recover() }()
	l.out.LogAttrs(l.ctx, level, text, attrs...)
}

// recoverPanic, when deferred, stops and logs a panic in the named field of Config.
func (l *logger) recoverPanic(field string) {
	if value := recover(); value != nil {
		l.write(slog.LevelError, field+" panicked", slog.String("type", fmt.Sprintf("%T", value)), slog.String("stack", stackTrace(0)))
	}
}

func (l *logger) payment(level slog.Level, text string, m *payq.Message, attrs ...slog.Attr) {
	all := append([]slog.Attr{slog.String("id", m.ID), slog.Int("deliveries", m.Deliveries)}, attrs...)
	l.write(level, text, all...)
}

func (l *logger) failure(m *payq.Message, r *settlement) {
	attrs := []slog.Attr{slog.String("action", r.action.String()), slog.Duration("delay", r.delay), slog.String("type", r.typeName)}
	switch {
	case r.stack != "":
		l.payment(slog.LevelError, "handler panicked", m, append(attrs, slog.String("stack", r.stack))...)
	case r.action == ActionReject:
		l.payment(slog.LevelError, "handler failed", m, attrs...)
	default:
		l.payment(slog.LevelWarn, "handler failed", m, attrs...)
	}
}

func (l *logger) suspect(m *payq.Message) {
	l.payment(slog.LevelWarn, "isolating a payment whose lease expired", m)
}

func (l *logger) overdue(id string, timeout time.Duration) {
	l.write(slog.LevelError, "handler is still running after its Timeout", slog.String("id", id), slog.Duration("timeout", timeout))
}

func (l *logger) allOverdue(ids []string) {
	l.write(slog.LevelError, "no handler is free: all are still running after their Timeout", slog.Any("ids", ids))
}

func (l *logger) notStarted(m *payq.Message) {
	l.payment(slog.LevelWarn, "payment arrived too late to start", m)
}

func (l *logger) slowToSettle(m *payq.Message, r *settlement, err error) {
	l.payment(slog.LevelWarn, "still trying to record the result", m, slog.String("action", r.action.String()), slog.Any("error", err))
}

func (l *logger) notSettled(m *payq.Message, r *settlement, err error, retried bool) {
	level, text := slog.LevelError, "result not recorded"
	if errors.Is(err, payq.ErrStaleReceipt) {
		level, text = slog.LevelWarn, "lease lost before the result was recorded"
		if retried { // the call that seemed to fail may be what used the receipt
			text = "result may not have been recorded"
		}
	}
	l.payment(level, text, m, slog.String("action", r.action.String()), slog.Any("error", err))
}

// renewalsEnded logs the last renewal's error. It leaves out the two that are
// normal: a stale receipt after the handler has settled its own payment, and the
// cancellation at the end of Run.
func (l *logger) renewalsEnded(id string, err error) {
	if err != nil && !errors.Is(err, payq.ErrStaleReceipt) && !errors.Is(err, context.Canceled) {
		l.write(slog.LevelWarn, "lease not renewed", slog.String("id", id), slog.Any("error", err))
	}
}

func (l *logger) outage(err error) {
	l.mu.Lock()
	due := time.Since(l.lastOutage) >= outageInterval
	if due {
		l.lastOutage = time.Now()
	}
	l.mu.Unlock()
	if due {
		l.write(slog.LevelWarn, "queue unavailable", slog.Any("error", err))
	}
}

// stackTrace lists the callers without the argument words that debug.Stack
// prints, which can be bytes of a payment. skip is the number of calls between the
// deferred function and this one.
func stackTrace(skip int) string {
	ownFrames := 3 + skip // Callers, stackTrace and the deferred function
	var callers [64]uintptr
	frames := runtime.CallersFrames(callers[:runtime.Callers(ownFrames, callers[:])])
	var trace strings.Builder
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		fmt.Fprintf(&trace, "%s\n\t%s:%d\n", frame.Function, frame.File, frame.Line)
	}
	return trace.String()
}
