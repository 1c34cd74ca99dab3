package postgres

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/payq/payq/internal/heartbeat"
)

// The pauses between queries that keep finding a payment which is due but which nobody
// can take, because a transaction has locked it.
const (
	firstHeldPause   = time.Millisecond
	longestHeldPause = 50 * time.Millisecond
)

// A watcher asks the server, for all of a handle's waiting receivers at once, what is
// ready and what is due next. It wakes as many of them as there are payments.
//
// No wake-up is lost, because it queries again whenever a receiver starts to wait, and
// whenever one that it woke has finished. Notifications and the poll only trigger a query.
type watcher struct {
	queue        *Queue
	wake         signal
	started      sync.Once
	emptyWakeUps atomic.Int64 // consecutive queries that woke a receiver, none of which got a payment

	mu      sync.Mutex
	waiting map[string][]chan struct{} // by group, oldest first; under "" those that take any
}

func newWatcher(q *Queue) *watcher {
	return &watcher{queue: q, wake: newSignal(), waiting: map[string][]chan struct{}{}}
}

// await calls try until it gets something or fails, and waits in between.
func (w *watcher) await(ctx context.Context, group string, try func() (bool, error)) error {
	got, err := try()
	if got || err != nil {
		return err
	}
	// A handle that never waits needs no listening connection.
	w.started.Do(func() {
		w.queue.goroutines.start(w.run)
		// Behind a pooler, notifications would go to whichever client had the session next.
		if db := &w.queue.db; db.direct && db.roomToListen {
			w.queue.goroutines.start(func() { db.pool.listener.serve(w.queue) })
		}
	})
	defer w.wake.send()
	for !got && err == nil {
		w.wait(ctx, group)
		if err = w.queue.enter(ctx); err == nil {
			got, err = try()
		}
	}
	if got {
		w.emptyWakeUps.Store(0)
	}
	return err
}

func (w *watcher) wait(ctx context.Context, group string) {
	woken := make(chan struct{})
	w.mu.Lock()
	w.waiting[group] = append(w.waiting[group], woken)
	w.mu.Unlock()
	w.wake.send()

	select {
	case <-woken:
		return
	case <-ctx.Done():
	case <-w.queue.goroutines.open.Done():
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.setWaiters(group, slices.DeleteFunc(w.waiting[group], func(c chan struct{}) bool { return c == woken }))
}

func (w *watcher) hasWaiters(group string) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.waiting[group]) > 0
}

// setWaiters replaces a group's waiters. The caller holds mu.
func (w *watcher) setWaiters(group string, waiters []chan struct{}) {
	if len(waiters) == 0 {
		delete(w.waiting, group)
	} else {
		w.waiting[group] = waiters
	}
}

func (w *watcher) run() {
	goroutines := w.queue.goroutines
	for goroutines.open.Err() == nil {
		var due <-chan time.Time
		if groups, general := w.wanted(); general+len(groups) > 0 {
			due = time.After(w.wakeReceivers(groups, general))
		}
		select {
		case <-w.wake:
		case <-due:
		case <-goroutines.open.Done():
		}
		if n := int(w.emptyWakeUps.Load()); n > 2 {
			goroutines.sleep(heartbeat.Backoff(firstHeldPause, longestHeldPause, n-2))
		}
	}
}

// wanted returns the groups that have waiters, and the number of waiters that take any payment.
func (w *watcher) wanted() (groups []string, general int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for group := range w.waiting {
		if group != "" {
			groups = append(groups, group)
		}
	}
	return groups, len(w.waiting[""])
}

// wakeReceivers wakes one receiver for each ready payment, and returns how soon to query again.
func (w *watcher) wakeReceivers(groups []string, general int) time.Duration {
	q := w.queue
	next := q.cfg.PollInterval
	if !q.db.roomToListen || q.db.pool.listener.serverFull.Load() {
		next = min(next, defaultPollInterval) // a longer interval was chosen with notifications in mind
	}
	ready := map[string]int{}
	args := []any{q.number, groups, general, micros(next), q.scanStart.current()}
	err := q.runInBackground(call{"payq_outlook", args, func(row pgx.Row) error {
		var group string
		var count int
		var nextMicros int64
		if err := row.Scan(&group, &count, &nextMicros); err != nil {
			return err
		}
		if count > 0 {
			ready[group] = count
		}
		next = min(next, time.Duration(nextMicros)*time.Microsecond)
		return nil
	}})

	w.mu.Lock()
	defer w.mu.Unlock()
	if err != nil { // each then tries for itself, and reports the outage if there is one
		for group, waiters := range w.waiting {
			ready[group] = len(waiters)
		}
	}
	if len(ready) == 0 {
		w.emptyWakeUps.Store(0)
	} else {
		w.emptyWakeUps.Add(1)
	}
	for group, count := range ready {
		waiters := w.waiting[group]
		count = min(count, len(waiters))
		for _, woken := range waiters[:count] {
			close(woken)
		}
		w.setWaiters(group, waiters[count:])
	}
	return next
}
