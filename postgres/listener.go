package postgres

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/payq/payq/internal/heartbeat"
)

const (
	// listenCheck is how long the listening connection may be silent before it is
	// tested, and how long it has to answer.
	listenCheck = 2 * time.Second
	// fullServerPause is how long the listener stays away from a server that has no connection to spare.
	fullServerPause = 10 * time.Second
	// The pauses before a background task tries again.
	firstRetryPause   = 20 * time.Millisecond
	longestRetryPause = 2 * time.Second
)

var errServerFull = &pgconn.PgError{Code: tooManyConnections}

// A listener receives notifications for all the handles on one pool, on one
// connection outside that pool, and wakes their watchers.
type listener struct {
	source     *pgxpool.Pool
	goroutines *goroutines
	started    sync.Once
	serverFull atomic.Bool // it has no connection because the server has none to spare

	mu          sync.Mutex
	subscribers map[string]map[*Queue]bool // by channel
	hangUp      context.CancelCauseFunc    // ends the current connection
	resubscribe context.CancelFunc         // ends the current wait for notifications
}

func newListener(source *pgxpool.Pool) *listener {
	return &listener{
		source: source, goroutines: newGoroutines(), subscribers: map[string]map[*Queue]bool{},
		hangUp: func(error) {}, resubscribe: func() {},
	}
}

// serve wakes q's watcher whenever another handle announces a change. It returns when q is closed.
func (l *listener) serve(q *Queue) {
	channel := q.announcer.channel
	l.mu.Lock()
	if l.subscribers[channel] == nil {
		l.subscribers[channel] = map[*Queue]bool{}
		l.resubscribe()
	}
	l.subscribers[channel][q] = true
	l.mu.Unlock()
	l.started.Do(func() { l.goroutines.start(l.run) })
	q.watcher.wake.send() // for what was announced just before it subscribed

	<-q.goroutines.open.Done()
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.subscribers[channel], q)
	if len(l.subscribers[channel]) == 0 {
		delete(l.subscribers, channel)
	}
}

// giveUpConnection frees the listener's place on a full server, for fullServerPause.
func (l *listener) giveUpConnection() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.hangUp(errServerFull)
}

func (l *listener) run() {
	for failures := 1; ; failures++ {
		ctx, hangUp := context.WithCancelCause(l.goroutines.open)
		l.mu.Lock()
		l.hangUp = hangUp
		l.mu.Unlock()
		began := time.Now()
		hangUp(l.listenOnce(ctx))
		if time.Since(began) > longestRetryPause {
			failures = 1
		}
		pause := heartbeat.Backoff(firstRetryPause, longestRetryPause, failures)
		if sqlState(context.Cause(ctx)) == tooManyConnections {
			pause = fullServerPause
			l.serverFull.Store(true)
			l.wake(nil) // so that the watchers start to poll
		}
		if !l.goroutines.sleep(pause) {
			return
		}
	}
}

// listenOnce listens on one connection, until that fails or ctx ends.
func (l *listener) listenOnce(ctx context.Context) error {
	// The connection comes from a pool, so that the caller's hooks have set it up.
	var conn *pgx.Conn
	err := withTimeout(ctx, backgroundTimeout, func(ctx context.Context) error {
		pooled, err := l.source.Acquire(ctx)
		if err == nil {
			conn = pooled.Hijack()
		}
		return err
	})
	if err != nil {
		return err
	}
	defer func() { _ = withTimeout(l.goroutines.alive, grace, conn.Close) }() // closed whatever this returns
	l.serverFull.Store(false)

	var channels []string
	for err == nil {
		channels, err = l.subscribeAndRelay(ctx, conn, channels)
	}
	return err
}

// subscribeAndRelay moves conn from the old channels to those now wanted, and returns
// these. It relays notifications until a new channel is wanted, or for listenCheck.
func (l *listener) subscribeAndRelay(ctx context.Context, conn *pgx.Conn, old []string) ([]string, error) {
	current, resubscribe := context.WithCancel(ctx)
	defer resubscribe()
	l.mu.Lock()
	channels := slices.Sorted(maps.Keys(l.subscribers))
	l.resubscribe = resubscribe
	l.mu.Unlock()

	// LISTEN can be repeated, so it also tests the connection.
	var statements []string
	for _, channel := range channels {
		statements = append(statements, "LISTEN "+quote(channel))
	}
	for _, channel := range old {
		if _, wanted := slices.BinarySearch(channels, channel); !wanted {
			statements = append(statements, "UNLISTEN "+quote(channel))
		}
	}
	err := withTimeout(ctx, listenCheck, func(ctx context.Context) error {
		return conn.PgConn().Exec(ctx, strings.Join(statements, ";")).Close()
	})
	if err != nil {
		return nil, err
	}
	for _, channel := range channels {
		if _, listened := slices.BinarySearch(old, channel); !listened {
			l.wake(&pgconn.Notification{Channel: channel}) // for what was announced while nobody listened
		}
	}

	err = withTimeout(current, listenCheck, func(ctx context.Context) error {
		for {
			n, err := conn.WaitForNotification(ctx)
			if err != nil {
				return err
			}
			l.wake(n) // nil if the pool's OnNotification has taken it
		}
	})
	if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled) {
		err = ctx.Err()
	}
	return channels, err
}

// wake wakes the watchers of n's channel, except that of its sender. For nil it wakes all.
func (l *listener) wake(n *pgconn.Notification) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for channel, queues := range l.subscribers {
		if n != nil && n.Channel != channel {
			continue
		}
		for q := range queues {
			if n == nil || n.Payload != q.announcer.sender {
				q.watcher.wake.send()
			}
		}
	}
}

func withTimeout(ctx context.Context, limit time.Duration, fn func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return fn(ctx)
}
