package peers

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"
	"github.com/stretchr/testify/require"

	"github.com/payq/payq/benchmarks/internal/load"
)

// riverManyWorkers is what River's own benchmark uses. River fetches a job for
// each idle worker, so this is how it receives in batches.
const riverManyWorkers = 2000

// riverPayment is unique by its id, so that River refuses a repeat as payq does.
type riverPayment struct {
	ID       string `json:"id" river:"unique"`
	Amount   int64  `json:"amount"`
	Currency string `json:"currency"`
	Body     string `json:"body"`
}

func (riverPayment) Kind() string { return "payment" }

func (riverPayment) InsertOpts() river.InsertOpts {
	return river.InsertOpts{UniqueOpts: river.UniqueOpts{ByArgs: true}}
}

func newRiverPayment(id string) riverPayment {
	return riverPayment{ID: id, Amount: load.Amount, Currency: load.Currency, Body: load.Body}
}

type (
	riverJob     = river.Job[riverPayment]
	riverHandler = func(context.Context, *riverJob) error
)

func migrateRiver(tb testing.TB, db database) {
	migrator, err := rivermigrate.New(riverpgxv5.New(db.pool), &rivermigrate.Config{Schema: db.schema, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(tb, err)
	_, err = migrator.Migrate(context.Background(), rivermigrate.DirectionUp, nil)
	require.NoError(tb, err)
}

// riverConfig lifts the limits that River's defaults put on throughput.
func riverConfig(db database, workers int, handler riverHandler) *river.Config {
	cfg := &river.Config{
		Schema:            db.schema,
		FetchCooldown:     river.FetchCooldownMin,
		FetchPollInterval: 10 * time.Millisecond,
		Queues:            map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: workers}},
		Workers:           river.NewWorkers(),
		Logger:            slog.New(slog.DiscardHandler),
	}
	river.AddWorker(cfg.Workers, river.WorkFunc(handler))
	return cfg
}

// writeLedgerAndComplete is a handler that writes the ledger and completes its job in one transaction.
func (db database) writeLedgerAndComplete(ctx context.Context, job *riverJob) error {
	return pgx.BeginFunc(ctx, db.pool, func(tx pgx.Tx) error {
		if err := db.writeLedger(ctx, tx, job.Args.ID, job.Args.Amount); err != nil {
			return err
		}
		_, err := river.JobCompleteTx[*riverpgxv5.Driver](ctx, tx, job)
		return err
	})
}

// riverRunner is a load.JobRunner.
type riverRunner struct {
	client *river.Client[pgx.Tx]
	tally  *load.Tally     // Work replaces it while the client is stopped.
	open   context.Context // Close cancels it.
	close  context.CancelFunc
}

func openRiver(tb testing.TB, db database, workers int, handler riverHandler) *riverRunner {
	migrateRiver(tb, db)
	s := &riverRunner{}
	s.open, s.close = context.WithCancel(context.Background())
	var err error
	s.client, err = river.NewClient(riverpgxv5.New(db.pool), riverConfig(db, workers, func(ctx context.Context, job *riverJob) error {
		err := handler(ctx, job)
		s.tally.Add(job.Args.ID, err)
		return err
	}))
	require.NoError(tb, err)
	return s
}

func (s *riverRunner) Submit(ids load.IDs, batch int) (err error) {
	for part := range ids.Batches(batch) {
		if batch == 1 {
			_, err = s.client.Insert(context.Background(), newRiverPayment(part.At(0)), nil)
		} else {
			// InsertManyFast isn't equivalent to SubmitBatch, because one repeated id fails the whole batch.
			jobs := make([]river.InsertManyParams, part.Len())
			for i := range jobs {
				jobs[i].Args = newRiverPayment(part.At(i))
			}
			_, err = s.client.InsertMany(context.Background(), jobs)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Work stops the client after the last handler. Stopping records the pending
// completions at once, so River isn't charged for its batching timer of up to 250 ms.
func (s *riverRunner) Work(n int) (load.Checksum, error) {
	var handling context.Context
	s.tally, handling = load.NewTally(s.open, n)
	if err := s.client.Start(context.Background()); err != nil {
		return 0, err
	}
	<-handling.Done()
	sum, err := s.tally.Result(handling)
	return sum, errors.Join(err, s.client.Stop(context.Background()))
}

func (s *riverRunner) Close() error {
	s.close()
	return nil
}
