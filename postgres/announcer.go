package postgres

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/payq/payq/internal/heartbeat"
)

const (
	// announceGap is the least time between a handle's notifications, and so between
	// its checks of the transactions that it watches.
	announceGap = 10 * time.Millisecond
	// watchLimit is how long a transaction is watched. Receivers find a later commit by polling.
	watchLimit = time.Minute
)

// An announcer tells every handle that a receiver may have something new to wait for.
//
// NOTIFY takes a server-wide lock from before a commit's sync until after it. So the
// announcer sends it afterwards, in a transaction that has nothing to sync. It learns
// that a caller's transaction has ended by watching its id.
type announcer struct {
	queue   *Queue
	channel string
	sender  string // the payload, by which a handle knows its own notifications
	wake    signal

	mu      sync.Mutex
	due     bool
	watched map[int64]time.Time // since when
}

func newAnnouncer(q *Queue) *announcer {
	// A channel's name has 63 bytes at most. Programs of every version must agree on it.
	hash := sha256.Sum256([]byte(q.cfg.Schema + "\x00" + q.cfg.Name))
	return &announcer{
		queue: q, channel: fmt.Sprintf("payq_%x", hash[:16]), sender: rand.Text(),
		wake: newSignal(), watched: map[int64]time.Time{},
	}
}

// changed announces a change that is committed.
func (a *announcer) changed() {
	a.queue.watcher.wake.send()
	a.mu.Lock()
	defer a.mu.Unlock()
	a.due = true
	a.wake.send()
}

// watch announces a change once its transaction has ended.
func (a *announcer) watch(xid int64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.watched[xid] = time.Now()
	a.wake.send()
}

func (a *announcer) run() {
	goroutines := a.queue.goroutines
	failures := 0
	for goroutines.open.Err() == nil {
		select {
		case <-a.wake:
		case <-goroutines.open.Done():
		}
		pause := announceGap
		if a.announce() == nil {
			failures = 0
		} else {
			failures++
			pause = heartbeat.Backoff(firstRetryPause, longestRetryPause, failures)
		}
		goroutines.sleep(pause)
	}
	_ = a.announce() // for a program that submits and exits; the poll covers a failure
}

func (a *announcer) announce() error {
	a.mu.Lock()
	maps.DeleteFunc(a.watched, func(_ int64, since time.Time) bool { return time.Since(since) > watchLimit })
	due, watched := a.due, slices.Collect(maps.Keys(a.watched))
	a.due = false
	a.mu.Unlock()
	if !due && len(watched) == 0 {
		return nil
	}

	var ended []int64
	err := a.queue.runInBackground(call{"payq_announce", []any{a.channel, a.sender, due, watched}, into(&ended)})

	a.mu.Lock()
	defer a.mu.Unlock()
	if err != nil {
		a.due = a.due || due
	} else if len(ended) > 0 {
		a.queue.watcher.wake.send()
		for _, xid := range ended {
			delete(a.watched, xid)
		}
	}
	if a.due || len(a.watched) > 0 {
		a.wake.send()
	}
	return err
}
