package worker_test

import (
	"context"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/workerhook"
	"github.com/payq/payq/worker"
)

func TestBackoffThatPanicsIsLoggedAndReplacedByTheDefault(t *testing.T) {
	bubble(t, payq.Config{}, func(r *rig) {
		table := []time.Duration{time.Hour}
		r.start(worker.Config{Backoff: func(deliveries int) time.Duration { return table[deliveries] }}, returning(errDeclined))
		r.submit("a")
		require.WithinRange(r, r.queue.MustLookup("a").VisibleAt, time.Now().Add(time.Second/2), time.Now().Add(time.Second))
		require.Regexp(r, `Backoff panicked.*panic_test.go`, r.log.String())
	})
}

func TestLimiterThatPanicsIsLoggedAndAskedAgain(t *testing.T) {
	bubble(t, payq.Config{}, func(r *rig) {
		mended := time.Now().Add(time.Minute)
		r.submit("a")
		r.start(worker.Config{Limiter: limiterFunc(func(context.Context) error {
			if time.Now().Before(mended) {
				panic("secret")
			}
			return nil
		})}, returning(nil))
		pass(time.Minute - time.Second)
		r.queue.RequireState(payq.StateReady, "a")
		require.Contains(r, r.log.String(), "Limiter panicked")
		require.NotContains(r, r.log.String(), "secret")
		pass(3 * time.Second)
		r.queue.RequireState(payq.StateCompleted, "a")
	})
}

type panickingWriter struct{}

func (panickingWriter) Write([]byte) (int, error) { panic("the log is broken") }

func TestLoggerThatPanicsLosesOnlyItsRecord(t *testing.T) {
	bubble(t, payq.Config{}, func(r *rig) {
		r.submit("a")
		ctx, cancel := context.WithTimeout(r.Context(), time.Second)
		defer cancel()
		cfg := worker.Config{Logger: slog.New(slog.NewTextHandler(panickingWriter{}, nil))}
		require.NoError(r, worker.Run(ctx, r.faulty, returning(worker.Permanent(errDeclined)), cfg))
		r.queue.RequireState(payq.StateDead, "a")
	})
}

func TestHandlerThatCanNeverWorkEndsRunAndCostsNoAttempt(t *testing.T) {
	bubble(t, payq.Config{MaxDeliveries: 1}, func(r *rig) {
		r.start(worker.Config{}, returning(workerhook.Fatal(errDeclined)))
		r.submit("a")
		require.Equal(r, errDeclined, r.result())
		r.queue.RequireState(payq.StateReady, "a")
	})
}
