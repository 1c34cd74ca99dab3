package postgres

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/payq/payq/internal/heartbeat"
)

const (
	// listenCheck is how long the listening connection may be silent before it is
	// tested, and how long it has to answer.
	listenCheck = 2 * time.Second
	// The pauses before a background task tries again.
	firstRetryPause   = 20 * time.Millisecond
	longestRetryPause = 2 * time.Second
)

// listen makes the watcher look whenever another handle announces a change.
func (q *Queue) listen() {
	if !q.db.direct {
		return // the notifications would go to whichever client had the session next
	}
	for failures := 1; ; failures++ {
		began := time.Now()
		q.listenOnce(q.goroutines.open)
		if time.Since(began) > longestRetryPause {
			failures = 1
		}
		if !q.goroutines.sleep(heartbeat.Backoff(firstRetryPause, longestRetryPause, failures)) {
			return
		}
	}
}

// listenOnce listens on one connection, until that fails.
func (q *Queue) listenOnce(ctx context.Context) {
	// It comes from the pool, so that the pool's hooks have set it up, and leaves for
	// good, so that it doesn't count against the pool's size.
	var conn *pgx.Conn
	err := withTimeout(ctx, backgroundTimeout, func(ctx context.Context) error {
		pooled, err := q.db.pool.Acquire(ctx)
		if err == nil {
			conn = pooled.Hijack()
		}
		return err
	})
	if err != nil {
		return
	}
	defer func() { _ = withTimeout(q.goroutines.alive, grace, conn.Close) }() // closed whatever this returns

	// LISTEN can be repeated, so it serves as the test too.
	subscribe := func(ctx context.Context) error {
		return conn.PgConn().Exec(ctx, "LISTEN "+quote(q.announcer.channel)).Close()
	}
	hear := func(ctx context.Context) error {
		// The notification is nil if the pool's OnNotification has taken it.
		n, err := conn.WaitForNotification(ctx)
		if err == nil && (n == nil || n.Payload != q.announcer.sender) {
			q.watcher.wake.send()
		}
		return err
	}
	if err = withTimeout(ctx, listenCheck, subscribe); err == nil {
		q.watcher.wake.send() // for what was announced while nobody listened
	}
	for err == nil {
		if err = withTimeout(ctx, listenCheck, hear); errors.Is(err, context.DeadlineExceeded) {
			err = withTimeout(ctx, listenCheck, subscribe)
		}
	}
}

func withTimeout(ctx context.Context, limit time.Duration, fn func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return fn(ctx)
}
