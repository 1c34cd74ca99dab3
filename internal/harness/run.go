package harness

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/payq/payq/internal/history"
)

// baseStallTimeout is how long a run may stand still, beyond what its leases and
// delays explain. It is long because a slow machine is no violation.
var baseStallTimeout = time.Minute

const (
	tick     = 100 * time.Millisecond
	auditors = 8
)

var errStalled = errors.New("no payment was accepted or finished")

// Progress says how far a run has come.
type Progress struct {
	Phase   string
	Ops     int
	Elapsed time.Duration
}

// A run is the state that its clients share.
type run struct {
	Config
	clock
	target   Target
	progress func(Progress)
	hosts    []host

	ctx  context.Context // ends when the run is interrupted, stalls or fails
	stop context.CancelCauseFunc

	ops          atomic.Int64
	progressMade atomic.Int64 // counts accepted, finished and audited payments, to detect a stall
	unfinished   atomic.Int64 // an estimate, which paces the producers
	lastPayment  atomic.Int64
	injecting    atomic.Bool
	drained      atomic.Bool
	consuming    sync.WaitGroup // consumers, and the calls that they put off
	clients      int32          // how many have been started
	injected     map[string]int // belongs to injectFaults until the load ends

	mu     sync.Mutex
	chunks [][]history.Event
}

// Run drives the target with a workload, drains it, audits every payment and
// judges the history. If ctx ends first, it judges what ran. It returns an error
// only if the run could not begin. progress may be nil.
func Run(ctx context.Context, cfg Config, target Target, progress func(Progress)) (*Report, error) {
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	if target.Kills+target.Freezes > 0 && target.Processes == 0 {
		return nil, errors.New("only a child process can be killed or frozen")
	}
	if cfg.Seed == 0 {
		cfg.Seed = 1 + rand.Uint64N(math.MaxUint32) // short, and exact as a JSON number
	}
	if progress == nil {
		progress = func(Progress) {}
	}
	target.Visibility, target.MaxDeliveries = cfg.Visibility, cfg.MaxDeliveries
	r := &run{Config: cfg, clock: clock{time.Now()}, target: target, progress: progress, injected: map[string]int{}}
	r.ctx, r.stop = context.WithCancelCause(ctx)
	defer func() { r.stop(nil) }()
	h := &history.History{MaxDeliveries: cfg.MaxDeliveries, Capacity: target.Capacity, Slack: target.slack()}
	if err := r.openHosts(); err != nil {
		return nil, errors.Join(err, r.closeHosts(h))
	}

	began := r.now()
	err := r.supervise("running", r.drive)
	elapsed := r.now() - began
	var stall error
	if cause := context.Cause(r.ctx); err == nil && errors.Is(cause, errStalled) {
		// The audit goes ahead, to show which payments are stuck.
		stall = cause
		r.ctx, r.stop = context.WithCancelCause(ctx)
	}
	if err == nil && r.ctx.Err() == nil {
		err = r.audit(h)
	}
	if err != nil {
		// Calls are stuck, so the queue can't be closed, and the history has holes.
		return &Report{Format: reportFormat, Verdict: Failed, Storage: target.Storage, Seed: cfg.Seed, Error: err.Error()}, nil
	}
	err = errors.Join(stall, r.closeHosts(h))
	if cause := context.Cause(r.ctx); !errors.Is(cause, context.Cause(ctx)) {
		err = errors.Join(cause, err)
	}
	progress(Progress{"checking", int(r.ops.Load()), r.now()})
	h.Events, r.chunks = slices.Concat(r.chunks...), nil
	return r.report(h, elapsed, err), nil
}

func (r *run) openHosts() error {
	if r.target.Processes == 0 {
		h, err := openHandle(r.target.Open, r.target.Spec, r.clock)
		if err == nil {
			r.hosts = []host{h}
		}
		return err
	}
	for range r.target.Processes {
		child, err := startProcess(r.target.Spec)
		if err != nil {
			return err
		}
		r.hosts = append(r.hosts, &remote{clock: r.clock, spec: r.target.Spec, child: child})
	}
	return nil
}

func (r *run) closeHosts(h *history.History) error {
	var errs []error
	for _, host := range r.hosts {
		leaked, err := host.close()
		h.Leaked += leaked
		if err != nil {
			errs = append(errs, fmt.Errorf("closing the queue: %w", err))
		}
	}
	r.hosts = nil
	return errors.Join(errs...)
}

// start runs a new client in group.
func (r *run) start(group *sync.WaitGroup, role func(*client)) {
	c := r.newClient(r.clients)
	r.clients++
	group.Go(func() {
		defer c.flush()
		role(c)
	})
}

// drive loads the queue and then lets the consumers drain it.
func (r *run) drive() {
	ctx, dismissConsumers := context.WithCancel(r.ctx)
	defer r.consuming.Wait()
	defer dismissConsumers()
	for range r.Consumers {
		r.start(&r.consuming, func(c *client) { c.consume(ctx) })
	}
	var load sync.WaitGroup
	r.injecting.Store(true)
	for range r.Producers {
		r.start(&load, (*client).produce)
	}
	r.start(&load, (*client).operate)
	r.start(&load, (*client).injectFaults)
	load.Wait()
	r.drained.Store(r.newClient(0).askUntilAnswered(r.ctx, awaitIdle).Answered)
}

// audit looks up every id that was ever offered. A journal is reopened first,
// so that the answers come from its files.
func (r *run) audit(h *history.History) error {
	if r.target.Storage == Journal {
		err := r.closeHosts(h)
		r.recordRestart()
		if err = errors.Join(err, r.openHosts()); err != nil {
			r.stop(fmt.Errorf("reopening the journal: %w", err))
			return nil
		}
	}
	ids := r.offeredIDs()
	return r.supervise("auditing", func() {
		var group sync.WaitGroup
		for share := range slices.Chunk(ids, len(ids)/auditors+1) {
			r.start(&group, func(c *client) {
				for i := 0; i < len(share) && c.ctx.Err() == nil; i++ {
					c.callUntilAnswered(history.Event{Verb: history.Lookup, ID: share[i]})
				}
			})
		}
		group.Wait()
		h.Unfinished = r.newClient(0).askUntilAnswered(r.ctx, survey).Unfinished
		h.Audited = r.ctx.Err() == nil
	})
}

func (r *run) offeredIDs() []string {
	ids := map[string]struct{}{}
	for _, chunk := range r.chunks {
		for i := range chunk {
			if chunk[i].Verb == history.Submit {
				ids[chunk[i].ID] = struct{}{}
			}
		}
	}
	return slices.Collect(maps.Keys(ids))
}

// supervise runs work and shows its progress. It stops a run that stands still,
// and returns an error if work doesn't end even then.
func (r *run) supervise(phase string, work func()) error {
	done := make(chan struct{})
	go func() {
		defer close(done)
		work()
	}()
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	// The timeout counts ticks and not time, so that a suspended process isn't taken for a stalled one.
	patience := baseStallTimeout + time.Duration(2*max(r.MaxDeliveries, poisonTries))*(r.Visibility+r.Delay)
	var seen int64
	var still time.Duration
	for {
		select {
		case <-done:
			return nil
		case <-ticker.C:
		}
		r.progress(Progress{phase, int(r.ops.Load()), r.now()})
		if n := r.progressMade.Load(); n != seen {
			seen, still = n, 0
		}
		still += tick
		if still > patience+baseStallTimeout {
			var stacks strings.Builder
			_ = pprof.Lookup("goroutine").WriteTo(&stacks, 1) // a Builder takes everything
			return fmt.Errorf("%w, and calls don't return:\n%s", context.Cause(r.ctx), &stacks)
		} else if still > patience {
			r.stop(fmt.Errorf("%w for %v", errStalled, patience))
		}
	}
}

func (r *run) addToHistory(events []history.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.chunks = append(r.chunks, events)
}

// countOperations counts one call's answers. Polls, retries and the audit are not
// operations, so a slow machine does as much real work as a fast one.
func (r *run) countOperations(events []history.Event) {
	var ops, accepted, finished, audited int64
	for i := range events {
		e := &events[i]
		switch {
		case e.Outcome == history.Unknown, e.Outcome == history.Empty, e.Outcome == history.Abandoned,
			e.Outcome == history.Full, e.Outcome == history.Skipped:
			continue
		case e.Verb == history.Lookup:
			audited++
			continue
		case e.Outcome != history.OK:
		case e.Verb == history.Submit:
			accepted++
		case e.Verb == history.Ack, e.Verb == history.Cancel:
			finished++
		}
		ops++
	}
	r.ops.Add(ops)
	if n := accepted + finished + audited; n > 0 {
		r.progressMade.Add(n)
		r.unfinished.Add(accepted - finished)
	}
}
