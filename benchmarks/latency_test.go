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

// verbs are a queue's single calls, with its own type of receipt R. Each
// contender pays for the same indirection, which is nothing beside a p99.9.
type verbs[R comparable] struct {
	load.Contender
	submit           func(context.Context, payq.Payment) error
	receive          func(context.Context) (id string, receipt R, err error)
	ack              func(context.Context, string, R) error
	changeVisibility func(context.Context, string, R, time.Duration) error
}

func payqVerbs(b *testing.B) verbs[payq.Receipt] {
	q, err := payq.New(payq.Config{})
	require.NoError(b, err)
	receive := func(ctx context.Context) (string, payq.Receipt, error) {
		m, err := q.Receive(ctx)
		return m.ID, m.Receipt, err
	}
	return verbs[payq.Receipt]{load.Payq{Queue: q}, q.Submit, receive, q.Ack, q.ChangeVisibility}
}

func baselineVerbs(b *testing.B) verbs[string] {
	c := load.NewBaseline(b)
	receive := func(ctx context.Context) (string, string, error) {
		m, err := c.Receive(ctx)
		return m.ID, m.Receipt, err
	}
	return verbs[string]{c, c.Queue.Submit, receive, c.Ack, c.ChangeVisibility}
}

// BenchmarkLatency times every call of 8 goroutines, while the id table grows
// from nothing to a million, and while 100,000 leases expire at one instant.
func BenchmarkLatency(b *testing.B) {
	load.Case(b, "growth", "baseline", func(b *testing.B) load.Sample { return duringGrowth(b, baselineVerbs) })
	load.Case(b, "growth", "payq", func(b *testing.B) load.Sample { return duringGrowth(b, payqVerbs) })
	load.Case(b, "expiry", "baseline", func(b *testing.B) load.Sample { return duringExpiry(b, baselineVerbs) })
	load.Case(b, "expiry", "payq", func(b *testing.B) load.Sample { return duringExpiry(b, payqVerbs) })
}

func duringGrowth[R comparable](b *testing.B, open func(*testing.B) verbs[R]) load.Sample {
	q := open(b)
	defer load.MustClose(b, q)
	ids := load.NewIDs(0, load.Backlog+load.Size(million))
	require.NoError(b, q.Submit(ids.Slice(0, load.Backlog), load.SetUpBatch))
	return q.timeCalls(b, ids, load.Backlog, runtime.GC)
}

func duringExpiry[R comparable](b *testing.B, open func(*testing.B) verbs[R]) load.Sample {
	// A trial counts only if the leases were all still live when it began. On a
	// busy machine that can take another try, with more time to set up.
	for lead := 500 * time.Millisecond; lead < 10*time.Second; lead *= 2 {
		if sample, inTime := expireAfter(b, open(b), lead); inTime {
			return sample
		}
	}
	b.Fatal("the machine is too busy to start the calls before the leases expire")
	return nil
}

func expireAfter[R comparable](b *testing.B, q verbs[R], lead time.Duration) (sample load.Sample, inTime bool) {
	defer load.MustClose(b, q)
	ctx, leases := context.Background(), load.Size(100_000)
	// As many cycles again as it takes to deliver every expired payment.
	waiting := load.Backlog + leases
	ids := load.NewIDs(0, waiting+2*waiting)
	require.NoError(b, q.Submit(ids.Slice(0, waiting), load.SetUpBatch))

	expiry := time.Now().Add(lead)
	for range leases {
		id, receipt, err := q.receive(ctx)
		require.NoError(b, err)
		require.NoError(b, q.changeVisibility(ctx, id, receipt, max(time.Until(expiry), 0)))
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
func (q verbs[R]) timeCalls(b *testing.B, ids load.IDs, waiting int, prepare func()) load.Sample {
	const goroutines, callsPerCycle = 8, 3
	timed := ids.Slice(waiting, ids.Len())
	var calls [goroutines][]time.Duration
	for i := range calls {
		// Written once now, so that no call pays for a page fault in it.
		calls[i] = slices.Repeat([]time.Duration{-1}, callsPerCycle*timed.Share(i, goroutines).Len())
	}
	prepare()
	received := load.Parallel(b, q, goroutines, func(i int) (load.Checksum, error) {
		return q.cycle(timed.Share(i, goroutines), calls[i])
	})
	load.Verify(b, ids, received+load.Drain(b, q, waiting))

	all := slices.Concat(calls[:]...)
	slices.Sort(all)
	return load.Sample{
		"p99.9-ns": float64(all[len(all)*999/1000]),
		"max-ns":   float64(all[len(all)-1]),
	}
}

// cycle records how long each call took. One clock read ends a call and starts the next.
func (q verbs[R]) cycle(ids load.IDs, calls []time.Duration) (sum load.Checksum, err error) {
	ctx, p := context.Background(), payq.Payment{Amount: load.Amount, Currency: load.Currency}
	start, last := time.Now(), time.Duration(0)
	lap := func() {
		now := time.Since(start)
		calls[0], calls, last = now-last, calls[1:], now
	}
	for i := range ids.Len() {
		p.ID = ids.At(i)
		if err := q.submit(ctx, p); err != nil {
			return 0, err
		}
		lap()
		id, receipt, err := q.receive(ctx)
		if err != nil {
			return 0, err
		}
		lap()
		if err := q.ack(ctx, id, receipt); err != nil {
			return 0, err
		}
		lap()
		sum += load.ChecksumOf(id)
	}
	return sum, nil
}
