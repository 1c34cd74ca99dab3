package payq

import (
	"sync/atomic"

	"github.com/payq/payq/internal/clock"
	"github.com/payq/payq/internal/journal"
)

// Open returns the queue kept in the directory dir, and makes the directory if it
// is missing. It is the queue of [New] with a journal: a call that changes a
// payment's fate succeeds only once that is synced to disk, and waits for the
// sync whatever its context does.
//
// Leases that were live when the queue stopped end as expired. After a crash,
// every payment that could have been handed out counts as possibly delivered.
// The settings, Shards too, may differ from those of the last Open.
//
// A directory has one owner at a time, and a second gets [ErrLocked]. A damaged
// journal gets [ErrCorrupt], and one of a newer format [errors.ErrUnsupported];
// neither changes a file. After [ErrStorage] from any call, close the queue and
// open it again.
func Open(dir string, cfg Config) (*Queue, error) { return open(dir, cfg, journal.Options{}) }

func open(dir string, cfg Config, opts journal.Options) (*Queue, error) {
	cfg, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	q := newQueue(cfg, clock.New())
	opts.NewFold = func() journal.Fold { return newReplay(newQueue(Config{Shards: 1}, q.clock)) }
	opts.OnFailure = func(err error) {
		q.failure.Store(&err)
		q.stop(err)
	}
	r := newReplay(q)
	log, clean, err := journal.Open(dir, opts, r.Apply)
	if err != nil {
		return nil, err
	}
	q.durable = &durable{log: log}
	r.resume(clean)
	if err := q.awaitSync(nil); err != nil {
		_ = log.Close() // it has failed, and err says how
		return nil, err
	}
	q.startSweeper()
	return q, nil
}

// durable ties a queue to its journal. A change appends its record under the lock
// that orders it, and the call waits for the disk after unlocking.
type durable struct {
	log *journal.Log
	// The position of the latest record but for deliveries, whose loss a restart allows for.
	changed atomic.Uint64
}

// awaitSync returns a call's answer once every change so far is synced: the call's
// own, and any that the answer could reveal.
func (q *Queue) awaitSync(answer error) error {
	if q.durable == nil {
		return answer
	}
	return q.durable.awaitSync(answer)
}

// awaitSync is kept out of line, so that Queue.awaitSync is small enough to be inlined.
//
//go:noinline
func (d *durable) awaitSync(answer error) error {
	if err := d.log.WaitSynced(journal.Position(d.changed.Load())); err != nil {
		return err
	}
	return answer
}

// awaitDeliveries waits until what made r's payments ready is synced, and their
// deliveries are written. So after a crash, whatever was handed out is found
// ready or in flight, and a payment that kills its process uses up its deliveries.
func (q *Queue) awaitDeliveries(r *receive) error {
	if q.durable == nil {
		return nil
	}
	if err := q.durable.log.WaitSynced(journal.Position(r.readyPosition)); err != nil {
		return err
	}
	return q.durable.log.WaitWritten(journal.Position(r.leasePosition))
}

// A shard keeps a scratch record up to this size, and leaves a larger one to the collector.
const maxScratchBytes = 4 << 10

// append adds a record built on s.record to the journal.
func (s *shard) append(record []byte, liveBytes int64) uint64 {
	if cap(record) <= maxScratchBytes {
		s.record = record[:0]
	}
	return uint64(s.q.durable.log.Append(record, liveBytes))
}

// appendChange is append for a record that awaitSync must wait for.
func (s *shard) appendChange(record []byte, liveBytes int64) uint64 {
	position, changed := s.append(record, liveBytes), &s.q.durable.changed
	for latest := changed.Load(); latest < position && !changed.CompareAndSwap(latest, position); {
		latest = changed.Load()
	}
	return position
}

// The log methods do nothing in memory. Those on the path of every payment leave
// their work to another function, so that the check is inlined.

func (s *shard) logSubmit(e *entry) {
	if s.q.durable != nil {
		s.appendSubmit(e)
	}
}

func (s *shard) appendSubmit(e *entry) {
	e.setReadyPosition(s.appendChange(submitRecord(s.record, e), unfinishedBytes(e)))
}

func (s *shard) logUpdate(e *entry) {
	if s.q.durable != nil {
		e.setReadyPosition(s.appendChange(updateRecord(s.record, e), 0))
	}
}

func (s *shard) logDelivery(e *entry, r *receive) {
	if s.q.durable != nil {
		s.appendDelivery(e, r)
	}
}

func (s *shard) appendDelivery(e *entry, r *receive) {
	r.leasePosition = s.append(updateRecord(s.record, e), 0)
}

func (s *shard) logFinish(e *entry, state State, forgetAt instant) {
	if s.q.durable != nil {
		s.appendFinish(e, state, forgetAt)
	}
}

func (s *shard) appendFinish(e *entry, state State, forgetAt instant) {
	s.appendChange(finishRecord(s.record, e.id, state, forgetAt), finishingBytes(e))
}

// logCancelGroup writes one record for the whole group, so that no crash leaves half of it.
func (s *shard) logCancelGroup(group string, forgetAt instant) {
	if s.q.durable != nil {
		s.appendChange(cancelGroupRecord(s.record, group, forgetAt), 0)
	}
}

// logRemoved, logGrown and logForgotten only tell the journal how large a snapshot would be.

func (s *shard) logRemoved(e *entry) {
	if s.q.durable != nil {
		s.q.durable.log.AddLive(finishingBytes(e))
	}
}

func (s *shard) logGrown(bytes int) {
	if s.q.durable != nil && bytes != 0 {
		s.q.durable.log.AddLive(int64(bytes))
	}
}

func (s *shard) logForgotten(ids, idBytes int) {
	if s.q.durable != nil && ids > 0 {
		s.q.durable.log.AddLive(-finishedBytes(ids, idBytes))
	}
}
