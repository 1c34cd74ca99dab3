package postgres

import (
	"context"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/payq/payq/internal/heartbeat"
	"github.com/payq/payq/internal/spec"
)

// A lockWait is the statement, if any, that limits how long a transaction waits for a lock.
type lockWait string

const (
	waitUnlimited lockWait = ""
	// A shared transaction soon gives up, or one caller's wait would become everyone's.
	waitShared lockWait = "SET LOCAL lock_timeout = '50ms'"
	// A batch lets go of the groups that it has, or they would all wait with it.
	waitInBatch lockWait = "SET LOCAL lock_timeout = '500ms'"
	// For a call on a connection that the gate can't spare.
	waitBriefly lockWait = "SET LOCAL lock_timeout = '5ms'"
)

// The pauses between the tries of a call that has met a lock and may not wait for it.
const (
	firstLockPause   = 10 * time.Millisecond
	longestLockPause = 500 * time.Millisecond
)

// A gate bounds the connections of a pool that are held for as long as a user's code
// likes: by a Transactional handler, or by a call that waits for a transaction's lock.
// One is always left for renewals. All the handles on a pool share its gate, or
// together they would take the last.
type gate struct {
	pool    *pgxpool.Pool
	holders semaphore // handlers and patient calls
	patient semaphore // the calls alone, so that they leave room for handlers; taken before holders
	retries semaphore // calls that are trying a lock again
	handles int       // guarded by gates
}

var gates = struct {
	sync.Mutex
	byPool map[*pgxpool.Pool]*gate
}{byPool: map[*pgxpool.Pool]*gate{}}

func joinGate(pool *pgxpool.Pool) *gate {
	gates.Lock()
	defer gates.Unlock()
	g := gates.byPool[pool]
	if g == nil {
		size := pool.Stat().MaxConns()
		g = &gate{pool: pool, holders: make(semaphore, size-1), patient: make(semaphore, size/2), retries: make(semaphore, 1)}
		gates.byPool[pool] = g
	}
	g.handles++
	return g
}

func (g *gate) leave() {
	gates.Lock()
	defer gates.Unlock()
	if g.handles--; g.handles == 0 {
		delete(gates.byPool, g.pool)
	}
}

// admitHandler waits for a place, which the handler gives back with holders.release.
func (g *gate) admitHandler(ctx context.Context) error {
	if cap(g.holders) == 0 {
		return spec.Invalid("the pool's MaxConns is 1, and Transactional needs 2 or more")
	}
	if !g.holders.acquire(ctx.Done()) {
		return ctx.Err()
	}
	return nil
}

// admitCall makes a call that may meet a lock. If there is a place, it waits in the
// server's line. If not, it tries briefly, and waits for a place between its tries.
// It can't just wait for one, since their holders may be waiting for its caller.
func (g *gate) admitCall(ctx context.Context, wait lockWait, try func(lockWait) error) error {
	placed := g.placeCall(alreadyOver)
	for tries := 1; !placed; tries++ {
		again := tries > 1
		if again && !g.retries.acquire(ctx.Done()) {
			return ctx.Err()
		}
		err := try(waitBriefly)
		if again {
			g.retries.release()
		}
		if !isLockTimeout(err) {
			return err
		}
		pause, cancel := context.WithTimeout(ctx, heartbeat.Backoff(firstLockPause, longestLockPause, tries))
		placed = g.placeCall(pause.Done())
		cancel()
	}
	defer g.patient.release()
	defer g.holders.release()
	return try(wait)
}

func (g *gate) placeCall(giveUp <-chan struct{}) bool {
	if !g.patient.acquire(giveUp) {
		return false
	}
	if !g.holders.acquire(giveUp) {
		g.patient.release()
		return false
	}
	return true
}

// A semaphore has as many places as its capacity.
type semaphore chan struct{}

// alreadyOver makes acquire take only a place that is free now.
var alreadyOver = func() <-chan struct{} {
	over := make(chan struct{})
	close(over)
	return over
}()

func (s semaphore) acquire(giveUp <-chan struct{}) bool {
	select {
	case s <- struct{}{}:
		return true
	default:
	}
	select {
	case s <- struct{}{}:
		return true
	case <-giveUp:
		return false
	}
}

func (s semaphore) release() { <-s }
