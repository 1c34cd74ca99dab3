package peers

import (
	"context"
	"log"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/payq/payq"
	"github.com/payq/payq/benchmarks/internal/load"
	"github.com/payq/payq/internal/pgtest"
)

func TestMain(m *testing.M) {
	m.Run()
	if err := pgtest.CloseShared(); err != nil {
		log.Fatal(err)
	}
}

// longLease never runs out in a benchmark.
const longLease = load.Timeout

// A contender's counts are chosen so that a trial takes from tenths of a second to a few seconds.
type contender struct {
	name             string
	singles, batched int
	open             func(*testing.B) load.Contender
}

// cycles runs the standard workload as one case.
func (c contender) cycles(b *testing.B, name string, goroutines, batch int) {
	w := load.Cycles{Count: load.Size(c.singles), Goroutines: goroutines, Batch: batch, Backlog: load.Size(load.Backlog)}
	if batch > 1 {
		w.Count = load.Size(c.batched)
	}
	load.Case(b, name, c.name, func(b *testing.B) load.Sample { return w.Run(b, c.open(b)) })
}

// BenchmarkMemory has the queues that keep nothing over a restart.
func BenchmarkMemory(b *testing.B) {
	contenders := []contender{
		{"payq", 1e6, 1e6, func(b *testing.B) load.Contender {
			q := load.InMemory(b, payq.Config{})
			q.Body = load.Body
			return q
		}},
		{"workqueue", 1e6, 1e6, func(*testing.B) load.Contender { return adapted{newWorkQueue()} }},
		{"channel", 1e6, 1e6, func(*testing.B) load.Contender { return adapted{newChannel()} }},
		{"jetstream", 15_000, 50_000, func(b *testing.B) load.Contender {
			return adapted{openJetStream(b, b.TempDir(), jetstream.MemoryStorage, longLease)}
		}},
	}
	for _, run := range []func(contender){
		func(c contender) { c.cycles(b, "1-goroutine", 1, 1) },
		func(c contender) { c.cycles(b, "8-goroutines", 8, 1) },
		func(c contender) { c.cycles(b, "64-goroutines", 64, 1) },
		func(c contender) {
			w := load.Pipeline{Count: load.Size(c.singles), Pairs: 4, Batch: 1}
			load.Case(b, "4-and-4", c.name, func(b *testing.B) load.Sample { return w.Run(b, c.open(b)) })
		},
		func(c contender) { c.cycles(b, "batches", 8, 100) },
	} {
		for _, c := range contenders {
			run(c)
		}
	}
}

// BenchmarkDisk has the queues that sync a submit before they confirm it.
func BenchmarkDisk(b *testing.B) {
	contenders := []contender{
		{"payq", 100_000, 500_000, func(b *testing.B) load.Contender { return load.OnJournal(b, b.TempDir()) }},
		{"jetstream", 2000, 5000, func(b *testing.B) load.Contender {
			return adapted{openJetStream(b, b.TempDir(), jetstream.FileStorage, longLease)}
		}},
		{"goqite", 1500, 10_000, func(b *testing.B) load.Contender { return adapted{openGoqite(b, b.TempDir(), longLease)} }},
	}
	for _, w := range []struct {
		name                        string
		goroutines, batch, onServer int
	}{
		{"64-goroutines", 64, 1, 6000},
		{"batches", 8, 100, 30_000},
	} {
		for _, c := range contenders {
			c.cycles(b, w.name, w.goroutines, w.batch)
		}
		// River has no receive call, so on PostgreSQL the goroutines only submit, and others consume.
		produce := jobs(w.onServer, w.goroutines, w.batch)
		load.Case(b, w.name, "river", func(b *testing.B) load.Sample { return runRiver(b, produce, riverManyWorkers) })
		load.Case(b, w.name, "payq-postgres", func(b *testing.B) load.Sample { return runPayq(b, produce) })
	}
}

func jobs(count, producers, batch int) load.Jobs {
	return load.Jobs{Count: load.Size(count), Producers: producers, Batch: batch, WarmUp: load.Size(count / 10)}
}

// runRiver runs a handler that does nothing, and checks that every completion reached the database.
func runRiver(b *testing.B, w load.Jobs, workers int) load.Sample {
	db := newDatabase(b)
	sample := w.Run(b, openRiver(b, db, workers, func(context.Context, *riverJob) error { return nil }))
	require.Equal(b, w.WarmUp+w.Count, db.count(b, "river_job WHERE state = 'completed'"))
	return sample
}

// runPayq has a consumer for each producer: in worker.Run, or with batches in a loop of the batch calls.
func runPayq(b *testing.B, w load.Jobs) load.Sample {
	q := openPayq(b, newDatabase(b))
	var service load.JobRunner = load.Consumers{Contender: q, Goroutines: w.Producers, Batch: w.Batch}
	if w.Batch == 1 {
		service = load.Worker{Payq: q.Payq, Concurrency: w.Producers, Handler: load.DoNothing}
	}
	sample := w.Run(b, service)
	require.Equal(b, w.WarmUp+w.Count, load.MustStats(b, q.Queue).Remembered)
	return sample
}

// BenchmarkPostgres sets payq beside River on one server.
func BenchmarkPostgres(b *testing.B) {
	const workers = 16
	singles, batches, booked := jobs(6000, workers, 1), jobs(40_000, 4, 100), jobs(4000, workers, 1)
	load.Case(b, "16-workers", "river", func(b *testing.B) load.Sample { return runRiver(b, singles, workers) })
	load.Case(b, "16-workers", "payq", func(b *testing.B) load.Sample { return runPayq(b, singles) })
	load.Case(b, "batches", "river", func(b *testing.B) load.Sample { return runRiver(b, batches, riverManyWorkers) })
	load.Case(b, "batches", "payq", func(b *testing.B) load.Sample { return runPayq(b, batches) })

	withLedger := func(name string, open func(*testing.B, database) load.JobRunner) {
		load.Case(b, "transactional", name, func(b *testing.B) load.Sample {
			db := newDatabase(b)
			sample := booked.Run(b, open(b, db))
			require.Equal(b, booked.WarmUp+booked.Count, db.count(b, "ledger"))
			return sample
		})
	}
	withLedger("river", func(b *testing.B, db database) load.JobRunner {
		return openRiver(b, db, workers, db.writeLedgerAndComplete)
	})
	withLedger("payq", func(b *testing.B, db database) load.JobRunner {
		q := openPayq(b, db)
		return load.Worker{Payq: q.Payq, Concurrency: workers, Handler: q.writeLedgerAndAck()}
	})
}

// BenchmarkPostgresCrowd times a receive beside 1,000,000 remembered ids and
// 100,000 blocked payments, and in an empty schema. The crowd is built once, so
// each trial reports both figures, from turns that it takes on the two queues.
func BenchmarkPostgresCrowd(b *testing.B) {
	empty, crowded := openPayq(b, newDatabase(b)), openPayq(b, newDatabase(b))
	defer load.MustClose(b, empty)
	defer load.MustClose(b, crowded)
	next := load.Size(1e6)
	load.FinishIDs(b, crowded, next)
	load.AddBlocked(b, crowded.Queue, load.Size(100_000))

	const turns, perTurn = 5, 100
	load.Case(b, "1-goroutine", "payq", func(b *testing.B) load.Sample {
		empty.db.vacuum(b)
		crowded.db.vacuum(b)
		sample := load.Sample{}
		for range turns {
			ids := load.NewIDs(next, load.Size(perTurn))
			next += ids.Len()
			sample["empty-ns/receive"] += load.TimeReceives(b, empty.Payq, ids, perTurn)["ns/receive"] / turns
			sample["crowded-ns/receive"] += load.TimeReceives(b, crowded.Payq, ids, perTurn)["ns/receive"] / turns
		}
		return sample
	})
}
