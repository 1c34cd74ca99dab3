// Command checkout is a small payment service built on payq. It accepts payments
// over HTTP, keeps them in a journal, and charges them through a slow and flaky
// stand-in for a payment provider. README.md shows how to try it.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"github.com/payq/payq"
	"github.com/payq/payq/worker"
)

// stopTimeout is how long requests and charges may go on after a signal. It is
// below the 30 seconds that Kubernetes allows before it kills a process.
const stopTimeout = 20 * time.Second

func main() {
	opts := parseFlags()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// A second signal kills the process. It must come a second after the first,
	// because tools such as timeout(1) send one signal twice.
	context.AfterFunc(ctx, func() { time.AfterFunc(time.Second, stop) })
	if err := run(ctx, opts); err != nil {
		fmt.Fprintln(os.Stderr, "checkout:", err)
		os.Exit(1)
	}
}

// run serves and charges until ctx ends or either fails, and then stops both.
func run(ctx context.Context, opts options) (err error) {
	q, err := payq.Open(opts.dir, payq.Config{
		MaxDeliveries: 10,
		Capacity:      opts.capacity,
		Retention:     7 * 24 * time.Hour, // longer than any client keeps retrying a key
	})
	if err != nil {
		return err
	}
	// The queue closes last, so that the final requests and charges are recorded.
	defer func() { err = errors.Join(err, q.Close()) }()

	listener, err := net.Listen("tcp", opts.addr)
	if err != nil {
		return err
	}
	server := &http.Server{Handler: newAPI(q), ReadTimeout: 10 * time.Second}
	slog.Info("listening", "url", "http://"+listener.Addr().String())

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			return err
		}
		return nil
	})
	group.Go(func() error {
		<-ctx.Done()
		slog.Info("stopping")
		stopCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), stopTimeout)
		defer cancel()
		return server.Shutdown(stopCtx)
	})
	group.Go(func() error {
		return worker.Run(ctx, q, charger(newProvider(opts.latency, opts.flakiness)), worker.Config{
			Concurrency:     opts.workers,
			Timeout:         time.Minute,
			ShutdownTimeout: stopTimeout,
			Backoff:         worker.ExponentialBackoff(200*time.Millisecond, time.Minute),
			Limiter:         rate.NewLimiter(rate.Limit(opts.rate), 1),
		})
	})
	return group.Wait()
}

// charger returns the handler: all that the worker needs to be told.
func charger(p *provider) worker.Handler {
	return func(ctx context.Context, m payq.Message) error {
		// A payment can be delivered twice. Its id, as the provider's
		// idempotency key, is what keeps the card from being charged twice.
		err := p.charge(ctx, m.ID, m.Body, m.Amount, m.Currency)
		if errors.Is(err, errUnknownCard) {
			return worker.Permanent(err) // no retry can mend it
		}
		return err
	}
}
