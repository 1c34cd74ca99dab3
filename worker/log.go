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

func (l *logger) payment(level slog.Level, text string, m *payq.Message, attrs ...slog.Attr) {
	all := append([]slog.Attr{slog.String("id", m.ID), slog.Int("deliveries", m.Deliveries)}, attrs...)
	l.out.LogAttrs(l.ctx, level, text, all...)
}

func (l *logger) failure(m *payq.Message, r *result) {
	attrs := []slog.Attr{slog.String("action", r.verb.String()), slog.Duration("delay", r.delay), slog.String("type", r.typeName)}
	switch {
	case r.stack != "":
		l.payment(slog.LevelError, "handler panicked", m, append(attrs, slog.String("stack", r.stack))...)
	case r.verb == verbReject:
		l.payment(slog.LevelError, "handler failed", m, attrs...)
	default:
		l.payment(slog.LevelWarn, "handler failed", m, attrs...)
	}
}

func (l *logger) notStarted(m *payq.Message) {
	l.payment(slog.LevelWarn, "payment arrived too late to start", m)
}

func (l *logger) notSettled(m *payq.Message, r *result, err error, retried bool) {
	level, text := slog.LevelError, "result not recorded"
	if errors.Is(err, payq.ErrStaleReceipt) {
		level, text = slog.LevelWarn, "lease lost before the result was recorded"
		if retried { // the call that seemed to fail may be what used the receipt
			text = "result may not have been recorded"
		}
	}
	l.payment(level, text, m, slog.String("action", r.verb.String()), slog.Any("error", err))
}

// renewalsEnded logs the last renewal's error. It leaves out the two that are
// normal: a stale receipt after the handler has settled its own payment, and the
// cancellation at the end of Run.
func (l *logger) renewalsEnded(id string, err error) {
	if err != nil && !errors.Is(err, payq.ErrStaleReceipt) && !errors.Is(err, context.Canceled) {
		l.out.LogAttrs(l.ctx, slog.LevelWarn, "lease not renewed", slog.String("id", id), slog.Any("error", err))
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
		l.out.LogAttrs(l.ctx, slog.LevelWarn, "queue unavailable", slog.Any("error", err))
	}
}

// stackTrace lists the callers without the argument words that debug.Stack
// prints, which can be bytes of a payment.
func stackTrace() string {
	const ownFrames = 4 // Callers, stackTrace, resultOfPanic and the deferred call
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
