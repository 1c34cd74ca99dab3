package benchmarks

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/payq/payq"
	"github.com/payq/payq/benchmarks/internal/load"
)

// BenchmarkShards shows whether the cost of finding work depends on the number of
// shards. By default a machine with 2 cores gets 32 shards, and one with 64 cores gets 1,024.
func BenchmarkShards(b *testing.B) {
	withBacklog := cycles(1, 1)
	withBacklog.Count /= 2
	withoutBacklog := withBacklog
	withoutBacklog.Backlog = 0

	compare := func(name string, trial func(*testing.B, load.Payq) load.Sample) {
		for _, shards := range []size{{"32", 32}, {"1024", 1024}} {
			load.Case(b, name, shards.name, func(b *testing.B) load.Sample {
				return trial(b, load.InMemory(b, payq.Config{Shards: shards.n}))
			})
		}
	}
	compare("no-backlog", func(b *testing.B, q load.Payq) load.Sample { return withoutBacklog.Run(b, q) })
	parallel := withoutBacklog
	parallel.Goroutines = 8
	compare("no-backlog-8-goroutines", func(b *testing.B, q load.Payq) load.Sample { return parallel.Run(b, q) })
	compare("empty", timeEmptyReceives)
	compare("priorities", func(b *testing.B, q load.Payq) load.Sample {
		q.HighPriorityEvery = 100
		return withBacklog.Run(b, q)
	})
}

// timeEmptyReceives times TryReceive on an empty queue, all of whose shards have held payments.
// Every priority has been used, which is the worst case.
func timeEmptyReceives(b *testing.B, q load.Payq) load.Sample {
	defer load.MustClose(b, q)
	load.FinishIDs(b, q, 20_000)
	ctx, queue, n := context.Background(), q.Queue.(*payq.Queue), load.Size(million/2)
	for _, priority := range []payq.Priority{payq.PriorityLow, payq.PriorityHigh} {
		require.NoError(b, queue.Submit(ctx, payq.Payment{ID: fmt.Sprintf("pay_%020d", priority), Amount: load.Amount, Priority: priority}))
		load.Drain(b, q, 1)
	}
	return load.Timed("receive", n, func() {
		for range n {
			if _, err := queue.TryReceive(ctx); !errors.Is(err, payq.ErrEmpty) {
				b.Fatalf("TryReceive on an empty queue returned %v", err)
			}
		}
	})
}
