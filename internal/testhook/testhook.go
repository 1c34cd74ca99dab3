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
	// NewFold returns the empty state into which a compaction replays a journal.
	NewFold func() journal.Fold
}

// Registered is the Engine[payq.Config, *payq.Queue] that package payq stores when it is loaded.
var Registered any
