package benchmarks

import (
	"context"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/payq/payq"
	"github.com/payq/payq/benchmarks/internal/load"
)

// BenchmarkLatency times every call of 8 goroutines, while the id table grows
// from nothing to a million, and while 100,000 leases expire at one instant.
func BenchmarkLatency(b *testing.B) {
	load.Case(b, "growth", "baseline", func(b *testing.B) load.Sample { return duringGrowth(b, baselineCalls) })
	load.Case(b, "growth", "payq", func(b *testing.B) load.Sample { return duringGrowth(b, payqCalls) })
	load.Case(b, "expiry", "baseline", func(b *testing.B) load.Sample { return duringExpiry(b, baselineCalls) })
	load.Case(b, "expiry", "payq", func(b *testing.B) load.Sample { return duringExpiry(b, payqCalls) })
}

func duringGrowth[R any](b *testing.B, open func(*testing.B, ...payq.ReceiveOption) calls[R]) load.Sample {
	q := open(b)
	defer load.MustClose(b, q)
	ids := load.NewIDs(0, load.Backlog+load.Size(million))
	require.NoError(b, q.Submit(ids.Slice(0, load.Backlog), load.SetUpBatch))
	return q.timeCalls(b, ids, load.Backlog, runtime.GC)
}

func duringExpiry[R any](b *testing.B, open func(*testing.B, ...payq.ReceiveOption) calls[R]) load.Sample {
	// A trial counts only if the leases were all still live when it began. On a
	// busy machine that can take another try, with more time to set up.
	for setUpTime := 500 * time.Millisecond; setUpTime < 10*time.Second; setUpTime *= 2 {
		if sample, inTime := expireAfter(b, open(b), setUpTime); inTime {
			return sample
		}
	}
	b.Fatal("the machine is too busy to start the calls before the leases expire")
	return nil
}

func expireAfter[R any](b *testing.B, q calls[R], setUpTime time.Duration) (sample load.Sample, inTime bool) {
	defer load.MustClose(b, q)
	ctx, leases := context.Background(), load.Size(100_000)
	// As many cycles again as it takes to deliver every expired payment.
	waiting := load.Backlog + leases
	ids := load.NewIDs(0, waiting+2*waiting)
	require.NoError(b, q.Submit(ids.Slice(0, waiting), load.SetUpBatch))

	expiry := time.Now().Add(setUpTime)
	for range leases {
		d, err := q.receive(ctx)
		require.NoError(b, err)
		require.NoError(b, q.changeVisibility(ctx, d.id, d.receipt, max(time.Until(expiry), 0)))
	}
	sample = q.timeCalls(b, ids, waiting, func() {
		runtime.GC()
		// A sleep can overshoot, so the last of the wait is a spin.
		time.Sleep(time.Until(expiry) - 20*time.Millisecond)
		for time.Until(expiry) > 100*time.Microsecond {
			continue
		}
		inTime = time.Now().Before(expiry)
	})
	return sample, inTime
}

// timeCalls cycles the ids after the first few, which are waiting in the
// queue already. It calls prepare just before the first call.
func (q calls[R]) timeCalls(b *testing.B, ids load.IDs, waiting int, prepare func()) load.Sample {
	const goroutines, callsPerCycle = 8, 3
	timed := ids.Slice(waiting, ids.Len())
	var durations [goroutines][]time.Duration
	for i := range durations {
		// Written once now, so that no call pays for a page fault in it.
		durations[i] = slices.Repeat([]time.Duration{-1}, callsPerCycle*timed.Share(i, goroutines).Len())
	}
	prepare()
	received := load.Parallel(b, q, goroutines, func(i int) (load.Checksum, error) {
		return q.cycle(timed.Share(i, goroutines), durations[i])
	})
	load.Verify(b, ids, received+load.Drain(b, q, waiting))

	all := slices.Concat(durations[:]...)
	slices.Sort(all)
	return load.Sample{
		"p99.9-ns": float64(all[len(all)*999/1000]),
		"max-ns":   float64(all[len(all)-1]),
	}
}

// cycle records how long each call took. One clock read ends a call and starts the next.
func (q calls[R]) cycle(ids load.IDs, durations []time.Duration) (sum load.Checksum, err error) {
	ctx, p := context.Background(), payq.Payment{Amount: load.Amount, Currency: load.Currency}
	start, last := time.Now(), time.Duration(0)
	lap := func() {
		now := time.Since(start)
		durations[0], durations, last = now-last, durations[1:], now
	}
	for i := range ids.Len() {
		p.ID = ids.At(i)
		if err := q.submit(ctx, p); err != nil {
			return 0, err
		}
		lap()
		d, err := q.receive(ctx)
		if err != nil {
			return 0, err
		}
		lap()
		if err := q.ack(ctx, d.id, d.receipt); err != nil {
			return 0, err
		}
		lap()
		sum += load.ChecksumOf(d.id)
	}
	return sum, nil
}
