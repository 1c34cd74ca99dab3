//go:build unix

package faulttest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"go.uber.org/goleak"

	"github.com/payq/payq"
	"github.com/payq/payq/postgres"
	"github.com/payq/payq/worker"
)

// With a database's URL in this variable, the test binary is a teller: a process
// that makes the bank's transfers until its standard input ends.
const tellerVariable = "PAYQ_TEST_TELLER"

const lease = 400 * time.Millisecond

func TestMain(m *testing.M) {
	if databaseURL := os.Getenv(tellerVariable); databaseURL != "" {
		go func() {
			_, _ = io.Copy(io.Discard, os.Stdin)
			os.Exit(0)
		}()
		fmt.Fprintln(os.Stderr, "teller:", runTeller(context.Background(), databaseURL))
		os.Exit(1)
	}
	goleak.VerifyTestMain(m)
}

func runTeller(ctx context.Context, databaseURL string) error {
	pool, err := pgxpool.New(ctx, databaseURL+"&pool_max_conns=8")
	if err != nil {
		return err
	}
	q, err := postgres.New(ctx, pool, postgres.Config{VisibilityTimeout: lease})
	if err != nil {
		return err
	}
	ended := make(chan error)
	go func() { ended <- dawdle(ctx, pool, q) }()
	go func() {
		ended <- worker.Run(ctx, q, q.Transactional(transfer), worker.Config{
			Concurrency: 4,
			Backoff:     worker.ExponentialBackoff(10*time.Millisecond, lease),
			Logger:      slog.New(slog.DiscardHandler),
		})
	}()
	return <-ended
}

// transfer moves the money and writes the ledger. Nothing in it is idempotent.
func transfer(ctx context.Context, tx pgx.Tx, m payq.Message) error {
	var from, to int
	if _, err := fmt.Sscan(m.Body, &from, &to); err != nil {
		return worker.Permanent(err)
	}
	// The accounts are locked in order, so that transfers don't deadlock.
	var batch pgx.Batch
	batch.Queue("SELECT FROM accounts WHERE id IN ($1, $2) ORDER BY id FOR UPDATE", from, to)
	batch.Queue("UPDATE accounts SET balance = balance - $2 WHERE id = $1", from, m.Amount)
	batch.Queue("UPDATE accounts SET balance = balance + $2 WHERE id = $1", to, m.Amount)
	batch.Queue("INSERT INTO ledger (payment, account, redelivered) VALUES ($1, $2, $3)", m.ID, m.Group, m.Redelivered)
	return tx.SendBatch(ctx, &batch).Close()
}

// dawdle is a slow worker that doesn't notice the end of its lease: it makes each
// transfer at about the time when a successor does. It counts its refusals.
func dawdle(ctx context.Context, pool *pgxpool.Pool, q *postgres.Queue) error {
	handle := q.Transactional(func(ctx context.Context, tx pgx.Tx, m payq.Message) error {
		if m.Deliveries == 1 {
			time.Sleep(time.Until(m.Deadline) + time.Duration(m.Amount%40-10)*time.Millisecond)
		}
		return transfer(ctx, tx, m)
	})
	for {
		m, err := q.Receive(ctx)
		if err == nil {
			err = handle(ctx, m)
		}
		if errors.Is(err, payq.ErrStaleReceipt) {
			_, err = pool.Exec(ctx, "INSERT INTO refusals VALUES ($1)", m.ID)
		}
		if err != nil && !errors.Is(err, worker.ErrSettled) {
			return err
		}
	}
}
