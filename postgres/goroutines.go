package postgres

import (
	"context"
	"sync"
	"time"

	"github.com/payq/payq/internal/heartbeat"
)

// goroutines starts and stops a handle's background goroutines.
type goroutines struct {
	open  context.Context // ends when Close is called
	alive context.Context // ends at most grace later, which aborts their calls to the server

	mu           sync.Mutex // keeps start from adding a goroutine once stop is waiting
	close, abort context.CancelFunc
	running      sync.WaitGroup
}

func newGoroutines() *goroutines {
	g := &goroutines{}
	g.alive, g.abort = context.WithCancel(context.Background())
	g.open, g.close = context.WithCancel(context.Background())
	return g
}

// start runs fn in a goroutine, unless stop has been called.
func (g *goroutines) start(fn func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.open.Err() == nil {
		g.running.Go(fn)
	}
}

func (g *goroutines) stop() {
	g.mu.Lock()
	g.close()
	g.mu.Unlock()
	defer g.abort()
	defer time.AfterFunc(grace, g.abort).Stop()
	g.running.Wait()
}

// sleep reports whether d passed before Close was called.
func (g *goroutines) sleep(d time.Duration) bool { return heartbeat.Sleep(g.open.Done(), d) }

// A signal wakes one goroutine. Sends that it has not yet received count as one.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) send() {
	select {
	case s <- struct{}{}:
	default:
	}
}
