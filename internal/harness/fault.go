package harness

import (
	"fmt"
	"slices"

	"github.com/payq/payq/internal/history"
)

// minOpsPerFault keeps every fault under load, however many a short run has.
const minOpsPerFault = 100

// injectFaults does the target's kills and faults. The load lasts until it returns.
func (c *client) injectFaults() {
	defer c.injecting.Store(false)
	var schedule []Fault
	for _, f := range append(slices.Clip(c.target.Faults), Fault{"kills", c.target.Kills, c.killOne}, Fault{"freezes", c.target.Freezes, c.freezeOne}) {
		schedule = append(schedule, slices.Repeat([]Fault{f}, f.Times)...)
	}
	c.random.Shuffle(len(schedule), func(i, j int) { schedule[i], schedule[j] = schedule[j], schedule[i] })
	for i, f := range schedule {
		if !c.awaitOps(int64(c.Ops) * int64(i+1) / int64(len(schedule)+1)) {
			return
		}
		if err := f.Inject(); err != nil {
			c.stop(fmt.Errorf("%s, after %d: %w", f.Name, c.injected[f.Name], err))
			return
		}
		c.injected[f.Name]++
	}
	if len(schedule) > 0 {
		c.awaitOps(0)
	}
}

// awaitOps waits until the run has made n operations, and some since the call.
func (c *client) awaitOps(n int64) bool {
	for n = max(n, c.ops.Load()+minOpsPerFault); c.ops.Load() < n; {
		if !pause(c.ctx, shortPause) {
			return false
		}
	}
	return true
}

func (c *client) anyChild() *remote { return c.hosts[c.random.IntN(len(c.hosts))].(*remote) }

func (c *client) killOne() error { return c.anyChild().replace(c.recordRestart) }

func (c *client) freezeOne() error { return freeze(c.anyChild().child.cmd.Process, 2*c.Visibility) }

// recordRestart records that the queue has no owner at this instant.
func (r *run) recordRestart() {
	if r.target.Storage == Journal {
		now := r.now()
		r.addToHistory([]history.Event{{Verb: history.Restart, Outcome: history.OK, Start: now, End: now}})
	}
}
