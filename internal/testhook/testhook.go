// Package testhook lets the tests in other packages reach some unexported
// functions of package payq, without making them part of its API.
package testhook

import (
	"time"

	"github.com/payq/payq/internal/journal"
)

// Engine holds those functions. Package payq imports this package, so its Config
// and *Queue can only be named here as type parameters.
type Engine[Config, Queue any] struct {
	// Open is payq.Open with a choice of filesystem and file sizes.
	Open func(dir string, cfg Config, opts journal.Options) (Queue, error)
	// Audit checks the invariants of a queue on which no call is running.
	Audit func(Queue) error
	// Suspend sleeps as a suspended machine does: only the wall clock advances. It needs a synctest bubble.
	Suspend func(Queue, time.Duration)
	// Compact compacts a queue's journal now, and calls between whenever the snapshot
	// has unlocked a shard. No other compaction may be running.
	Compact func(q Queue, between func()) error
	// Replay returns a journal's queue as it was when it stopped, and whether that was a
	// Close. The queue is only good for Compact and Log.
	Replay func(dir string, opts journal.Options) (q Queue, clean bool, err error)
	// Log returns a queue's journal.
	Log func(Queue) *journal.Log
}

// Registered is the Engine[payq.Config, *payq.Queue] that package payq stores when it is loaded.
var Registered any
