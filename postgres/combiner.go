package postgres

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/heartbeat"
)

const (
	// maxRoundSize bounds the requests in one round.
	maxRoundSize = 256
	// maxRoundDelay is how long a round can hold up the next, as on a silent connection.
	maxRoundDelay = 250 * time.Millisecond
)

// A combiner lets concurrent callers share a transaction, and so its round trip and
// its fsync. Each such transaction is a round. Rounds with the same key run one at a
// time, and each takes all the requests that arrived during the one before. So a lone
// caller waits for nobody.
type combiner[K comparable, R any] struct {
	queue *Queue
	// urgent marks calls that have to beat a lease's deadline. They can use the reserve,
	// and return as soon as their context's deadline passes, so that there is time to try again.
	urgent bool
	// send serves the requests, and writes its answers into them.
	send func(ctx context.Context, conn *pgx.Conn, key K, requests []R) error
	// unwanted, unless nil, gets each answer whose caller has stopped waiting for it.
	unwanted func(answer R)

	mu      sync.Mutex
	pending map[K][]*ticket[R] // a key is present while it has a round under way
}

// A ticket belongs to its caller while it is pending, and then to its round until done is closed.
type ticket[R any] struct {
	request R
	err     error
	done    chan struct{}
	// decided is set by whichever comes first: the round's answer, or the caller's giving up on it.
	decided atomic.Bool
}

func (c *combiner[K, R]) init(q *Queue, send func(context.Context, *pgx.Conn, K, []R) error) {
	c.queue, c.send, c.pending = q, send, map[K][]*ticket[R]{}
}

// do adds the request to the next round, and returns it with that round's answer in it.
func (c *combiner[K, R]) do(ctx context.Context, key K, request R) (answer R, err error) {
	t := &ticket[R]{request: request, done: make(chan struct{})}
	c.mu.Lock()
	others, underWay := c.pending[key]
	c.pending[key] = append(others, t)
	c.mu.Unlock()
	if !underWay {
		c.startRound(key)
	}

	select {
	case <-t.done:
		return t.request, t.err
	case <-ctx.Done():
		err = ctx.Err()
	case <-c.queue.goroutines.open.Done():
		err = payq.ErrClosed
	}
	if withdrawn := c.withdraw(key, t); withdrawn {
		return answer, err
	}
	if !c.urgent || !errors.Is(err, context.DeadlineExceeded) {
		heartbeat.Sleep(t.done, grace)
	}
	if answered := t.decided.Swap(true); answered && t.err == nil {
		return t.request, nil
	}
	return answer, err
}

// withdraw removes t if no round has claimed it, and reports whether it did.
func (c *combiner[K, R]) withdraw(key K, t *ticket[R]) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.Index(c.pending[key], t)
	if i >= 0 {
		c.pending[key] = slices.Delete(c.pending[key], i, i+1)
	}
	return i >= 0
}

// startRound starts a round, if any request is pending.
func (c *combiner[K, R]) startRound(key K) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.pending[key]) == 0 {
		delete(c.pending, key)
		return
	}
	c.queue.goroutines.start(func() {
		served := make(chan struct{})
		overdue := time.AfterFunc(maxRoundDelay, func() {
			c.awaitFreeConnection(served)
			c.startRound(key)
		})
		c.round(key, served)
		if inTime := overdue.Stop(); inTime {
			c.startRound(key)
		}
	})
}

// awaitFreeConnection waits while the pool is full and the current round still has no
// connection, because a second round would only queue behind it.
func (c *combiner[K, R]) awaitFreeConnection(served <-chan struct{}) {
	for pool := c.queue.db.pool; ; {
		if stat := pool.Stat(); stat.IdleConns() > 0 || stat.TotalConns() < stat.MaxConns() {
			return
		}
		select {
		case <-served:
			return
		case <-time.After(maxRoundDelay):
		}
	}
}

// round runs one transaction. It closes served once it has a connection, or has failed to get one.
func (c *combiner[K, R]) round(key K, served chan<- struct{}) {
	var tickets []*ticket[R]
	var requests []R
	connected := false
	acquire := c.queue.db.pool.acquire
	if c.urgent {
		acquire = c.queue.db.pool.acquireUrgently
	}
	err := c.queue.inBackground(func(ctx context.Context) error {
		// The connection comes first, so that callers can withdraw while the pool is busy.
		return withConn(ctx, acquire, func(conn *pgx.Conn) error {
			connected = true
			close(served)
			c.gather(key)
			tickets = c.claim(key)
			if len(tickets) == 0 {
				return nil
			}
			requests = make([]R, len(tickets))
			for i, t := range tickets {
				requests[i] = t.request
			}
			return c.send(ctx, conn, key, requests)
		})
	})
	if !connected {
		tickets = c.claim(key)
		close(served)
	}
	for i, t := range tickets {
		t.err = err
		if err == nil {
			t.request = requests[i]
		}
		if callerLeft := t.decided.Swap(true); callerLeft && err == nil && c.unwanted != nil {
			c.unwanted(t.request)
		}
		close(t.done)
	}
}

// gather yields the processor for as long as that brings more requests. The callers that
// a round has just answered are runnable, and would otherwise miss the next by microseconds.
func (c *combiner[K, R]) gather(key K) {
	for before := c.waiting(key); before < maxRoundSize; {
		runtime.Gosched()
		now := c.waiting(key)
		if now <= before {
			return
		}
		before = now
	}
}

func (c *combiner[K, R]) waiting(key K) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.pending[key])
}

func (c *combiner[K, R]) claim(key K) []*ticket[R] {
	c.mu.Lock()
	defer c.mu.Unlock()
	pending := c.pending[key]
	n := min(len(pending), maxRoundSize)
	if n > 0 {
		c.pending[key] = pending[n:]
	}
	return pending[:n:n]
}
