// Package waitlist lets goroutines sleep until a condition may hold, or until their
// context ends.
//
// A waiter joins the list, checks its condition, and only then sleeps. A waker makes
// the condition true, and only then looks for waiters. So one of the two always sees
// the other, and no wake-up is lost.
package waitlist

import (
	"context"
	"sync"
	"sync/atomic"
)

// maxSpares bounds the waiters that a list keeps for reuse.
const maxSpares = 64

// A List holds waiters by key, and wakes those of one key in the order in which they
// came. The zero value is ready to use. Its mutex is never held while it calls out.
type List struct {
	length atomic.Int32 // lets a waker skip the mutex while nobody waits

	mu      sync.Mutex
	unkeyed *waiter            // the first waiter for the empty key, which needs no map
	keyed   map[string]*waiter // the first waiter for each other key
	spares  []*waiter
}

// A waiter is a node in the circular list of its key.
type waiter struct {
	wake           chan struct{} // gets one value when a waker removes the waiter
	previous, next *waiter
}

// Len returns the number of waiters.
func (l *List) Len() int { return int(l.length.Load()) }

// Wait joins the list and calls done. If that returns false, it sleeps until it is
// woken or ctx ends. It reports whether it was woken. A caller that was woken, and
// then leaves without acting on the condition, must pass the wake-up on with Wake.
func (l *List) Wait(ctx context.Context, key string, done func() bool) (woken bool) {
	w := l.join(key)
	if !done() {
		select {
		case <-w.wake:
			woken = true
		case <-ctx.Done():
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !woken {
		select {
		case <-w.wake: // it came too late for this waiter, so the next one gets it
			l.wakeFirst(key)
		default:
			l.remove(key, w)
		}
	}
	if len(l.spares) < maxSpares {
		l.spares = append(l.spares, w)
	}
	return woken
}

// Wake wakes up to n of the waiters for key.
func (l *List) Wake(key string, n int) {
	if l.length.Load() > 0 {
		l.wake(key, n)
	}
}

func (l *List) wake(key string, n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for ; n > 0 && l.first(key) != nil; n-- {
		l.wakeFirst(key)
	}
}

// WakeAll wakes every waiter.
func (l *List) WakeAll() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.unkeyed != nil {
		l.wakeFirst("")
	}
	for key := range l.keyed {
		for l.keyed[key] != nil {
			l.wakeFirst(key)
		}
	}
}

func (l *List) join(key string) (w *waiter) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if last := len(l.spares) - 1; last >= 0 {
		w, l.spares = l.spares[last], l.spares[:last]
	} else {
		w = &waiter{wake: make(chan struct{}, 1)}
	}
	if first := l.first(key); first != nil {
		w.previous, w.next = first.previous, first
		w.previous.next, first.previous = w, w
	} else {
		w.previous, w.next = w, w
		l.setFirst(key, w)
	}
	l.length.Add(1)
	return w
}

// The methods below need the mutex.

func (l *List) wakeFirst(key string) {
	if w := l.first(key); w != nil {
		l.remove(key, w)
		w.wake <- struct{}{}
	}
}

func (l *List) remove(key string, w *waiter) {
	if w.next == w {
		l.setFirst(key, nil)
	} else if l.first(key) == w {
		l.setFirst(key, w.next)
	}
	w.previous.next, w.next.previous = w.next, w.previous
	w.previous, w.next = nil, nil
	if l.length.Add(-1) == 0 {
		l.keyed = nil // a map never shrinks
	}
}

func (l *List) first(key string) *waiter {
	if key == "" {
		return l.unkeyed
	}
	return l.keyed[key]
}

func (l *List) setFirst(key string, w *waiter) {
	switch {
	case key == "":
		l.unkeyed = w
	case w == nil:
		delete(l.keyed, key)
	case l.keyed == nil:
		l.keyed = map[string]*waiter{key: w}
	default:
		l.keyed[key] = w
	}
}
