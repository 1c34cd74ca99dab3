package worker

import (
	"maps"
	"slices"
	"sync"
)

// overdueHandlers are those that are still running after their Timeout. Nothing can
// stop a goroutine, so each keeps its slot, and all that a worker can do is to say so.
type overdueHandlers struct {
	mu  sync.Mutex
	ids map[*slot]string // of their payments
}

// reportOverdue logs the handler that s runs for a payment, and logs again if no other
// slot is left to do any work.
func (p *pool) reportOverdue(s *slot, id string) {
	p.isolation.release(s) // or a handler that hangs would block the other suspects for ever
	p.log.overdue(id, p.cfg.Timeout)
	p.overdue.mu.Lock()
	defer p.overdue.mu.Unlock()
	p.overdue.ids[s] = id
	if len(p.overdue.ids) == p.cfg.Concurrency {
		p.log.allOverdue(slices.Sorted(maps.Values(p.overdue.ids)))
	}
}

func (o *overdueHandlers) remove(s *slot) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.ids, s)
}
