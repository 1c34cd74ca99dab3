package journal

import (
	"runtime"
	"sync/atomic"
	"time"
)

// idleYields is how often a sync yields the processor before it checks that the callers it
// waits for are still at work. With nothing else to run, that takes about 20 µs.
const idleYields = 128

// A gathering tells a sync whom to wait for. The callers that one sync releases are usually
// about to append again. If the next sync began at once they would all miss it, and the
// callers would split into two halves that take turns. Waiting for them doubles the records
// in each sync. Log.mu guards the fields, but joined is also polled without it.
type gathering struct {
	waiting int32        // callers in WaitSynced, those that are released but haven't run included
	joined  atomic.Int32 // those of them that need a sync which hasn't begun

	covered  Position      // the last position of the latest sync to begin
	expected int32         // waiting, when the last sync ended
	lastSync time.Duration // how long that took
}

// begin notes that a sync of the records up to position has begun.
func (g *gathering) begin(position Position) {
	g.covered = position
	g.joined.Store(0)
}

// gather delays a sync until as many callers have joined it as were waiting at the end of
// the last one. It gives up once nobody is appending or about to, and after as long as a
// sync takes. It sleeps while woken callers have yet to run. After that it polls, because
// a timer is too coarse. It needs the syncer role and mu, and releases mu meanwhile.
func (l *Log) gather() {
	g := &l.gathering
	expected, limit := g.expected, g.lastSync
	if g.joined.Load() >= expected {
		return
	}
	start := time.Now()
	incomplete := func() bool { return g.joined.Load() < expected && time.Since(start) < limit }
	for active := true; active && incomplete(); {
		if l.relay.busy() {
			l.relay.yield()
			continue
		}
		appended := l.appended
		l.mu.Unlock()
		for i := 0; i < idleYields && incomplete(); i++ {
			runtime.Gosched()
		}
		l.mu.Lock()
		active = l.appended != appended || l.writer.held || l.relay.busy()
	}
}
