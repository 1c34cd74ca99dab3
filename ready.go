package payq

// readyLists holds a shard's ready entries, in one FIFO for each priority. The lists
// are linked through the entries, so their methods take the shard's slab.
type readyLists struct {
	// The head's link back and the tail's link forward are never read, so taking the
	// head writes to no other entry.
	lists [priorityCount]struct{ head, tail slot }
}

// has reports whether a priority has a ready entry.
func (r *readyLists) has(rank int) bool { return r.lists[rank].head != 0 }

// oldest returns the head of a list that isn't empty.
func (r *readyLists) oldest(b *slab, rank int) *entry {
	l := &r.lists[rank]
	e := b.at(l.head)
	if l.head != l.tail {
		b.prefetch(e.next) // it is taken next, and under a long backlog it has left the cache
	}
	return e
}

func (r *readyLists) push(b *slab, e *entry) {
	l := &r.lists[e.priority.rank()]
	if l.head == 0 {
		l.head = e.slot
	} else {
		b.at(l.tail).next = e.slot
		e.setPrevious(l.tail)
	}
	l.tail = e.slot
}

func (r *readyLists) remove(b *slab, e *entry) {
	switch l := &r.lists[e.priority.rank()]; {
	case l.head == l.tail:
		l.head, l.tail = 0, 0
	case e.slot == l.head:
		l.head = e.next
	case e.slot == l.tail:
		l.tail = e.previous()
	default:
		b.at(e.previous()).next = e.next
		b.at(e.next).setPrevious(e.previous())
	}
}

// each visits the entries of each list, oldest first. Visit must not change the lists.
func (r *readyLists) each(b *slab, visit func(*entry)) {
	for _, l := range r.lists {
		for s := l.head; s != 0; s = b.at(s).next {
			visit(b.at(s))
			if s == l.tail {
				break
			}
		}
	}
}
