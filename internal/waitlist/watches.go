package waitlist

// Watches holds one-time events that goroutines wait for, by key. Unlike a List, it hands
// each waiter a value from the moment of the event. The zero value is ready to use. It
// has no mutex of its own, so its owner's must guard every method.
type Watches[K comparable, V any] struct{ byKey map[K]*Watch[V] }

// A Watch is shared by all that wait for one key.
type Watch[V any] struct {
	// Done is closed at the event. From then on Value can be read without a mutex.
	Done    chan struct{}
	Value   V
	waiters int
}

// Len returns the number of keys that are watched.
func (ws *Watches[K, V]) Len() int { return len(ws.byKey) }

// Has reports whether anybody waits for key.
func (ws *Watches[K, V]) Has(key K) bool { return len(ws.byKey) > 0 && ws.byKey[key] != nil }

// Join adds a waiter for key. One that gives up must call Leave.
func (ws *Watches[K, V]) Join(key K) *Watch[V] {
	if ws.byKey == nil {
		ws.byKey = map[K]*Watch[V]{}
	}
	w := ws.byKey[key]
	if w == nil {
		w = &Watch[V]{Done: make(chan struct{})}
		ws.byKey[key] = w
	}
	w.waiters++
	return w
}

// Leave undoes Join. It is harmless after the event.
func (ws *Watches[K, V]) Leave(key K, w *Watch[V]) {
	w.waiters--
	if w.waiters == 0 && ws.byKey[key] == w {
		ws.delete(key)
	}
}

// Fire gives a value to the waiters for key, of which there must be some.
func (ws *Watches[K, V]) Fire(key K, value V) {
	w := ws.byKey[key]
	w.Value = value
	close(w.Done)
	ws.delete(key)
}

func (ws *Watches[K, V]) delete(key K) {
	delete(ws.byKey, key)
	if len(ws.byKey) == 0 {
		ws.byKey = nil // a map never shrinks
	}
}
