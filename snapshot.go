package payq

import "github.com/payq/payq/internal/record"

// Snapshot emits the fewest records that rebuild the replayed queue, which has one
// shard. Each collection comes in its order. Blocked payments come last, and so
// behind the heads of their groups.
func (r *replay) Snapshot(emit func(record []byte) error) error {
	r.markPossiblyDelivered()
	s := r.q.shards[0]
	data := record.AppendOpen(nil, false, r.generation)
	err := emit(data)
	for id, finished := range s.ids.AllFinished(int64(r.now)) {
		if err != nil {
			break
		}
		data = record.AppendRemember(data[:0], id, finished.State, finished.ForgetAt, finished.Fingerprint)
		err = emit(data)
	}

	write := func(e *entry) {
		if err == nil {
			data = submitRecord(data[:0], e)
			err = emit(data)
		}
	}
	s.ready.each(&s.slab, write)
	for _, t := range sortedTimers(append(s.leases[:], s.delays[:]...)...) {
		write(t.entry)
	}
	for _, p := range s.slab.pages {
		p.each(StateDead, write)
	}
	for head := range r.q.stripes[0].heads {
		for m, more := head, true; more; m, more = m.next, m.next != head {
			if e := s.slab.at(m.slot); e.state == StateBlocked {
				write(e)
			}
		}
	}
	return err
}
