package payq

import (
	"cmp"
	"context"
	"sync/atomic"

	"github.com/payq/payq/internal/idset"
	"github.com/payq/payq/internal/journal"
	"github.com/payq/payq/internal/readonly"
	"github.com/payq/payq/internal/record"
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
func Open(dir string, cfg Config) (*Queue, error) {
	return open(dir, cfg, journal.Options{KeepSpares: true})
}

func open(dir string, cfg Config, opts journal.Options) (*Queue, error) {
	r, clean, err := replayJournal(dir, cfg, opts)
	if err != nil {
		return nil, err
	}
	q := r.q
	r.resume(clean)
	q.durable.log.EnableCompaction(q.writeSnapshot)
	if err := q.awaitSync(nil); err != nil {
		_ = q.durable.log.Close() // it has failed, and err says how
		return nil, err
	}
	q.startSweeper()
	return q, nil
}

// replayJournal opens a journal, and applies its records to a new queue.
func replayJournal(dir string, cfg Config, opts journal.Options) (r *replay, clean bool, err error) {
	if cfg, err = cfg.withDefaults(); err != nil {
		return nil, false, err
	}
	r = newReplay(cfg)
	q := r.q
	opts.Verify = r.verify
	opts.OnFailure = func(err error) {
		q.failure.Store(&err)
		q.stop(err)
	}
	log, clean, err := journal.Open(dir, opts, r.apply)
	if err != nil {
		return nil, false, err
	}
	q.durable = &durable{log: log}
	return r, clean, nil
}

// readerConfig is that of a queue that only shows a journal. A replay needs no other settings.
var readerConfig = Config{Shards: 4}

func init() {
	readonly.Register(func(ctx context.Context, dir string) (*Queue, error) {
		r := newReplay(readerConfig)
		clean, err := journal.Read(dir, func(version int, data []byte) error {
			if err := ctx.Err(); err != nil {
				return err
			}
			return r.apply(version, data)
		}, r.verify)
		if err := cmp.Or(ctx.Err(), err); err != nil {
			return nil, err
		}
		return r.closedQueue(clean), nil
	})
}

// closedQueue ends a replay as Open does, but in memory only.
func (r *replay) closedQueue(clean bool) *Queue {
	r.resume(clean)
	r.q.startSweeper()
	_ = r.q.Close() // only a journal can fail
	return r.q
}

// durable ties a queue to its journal. A change appends its record under the lock
// that orders it, and the call waits for the disk after unlocking.
type durable struct {
	log *journal.Log
	// Position of the last record that must be synced. Deliveries are left out,
	// because recovery tolerates losing them.
	lastChange atomic.Uint64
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
	if err := d.log.WaitSynced(journal.Position(d.lastChange.Load())); err != nil {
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

// A shard reuses the buffer in which it encodes records, unless that has grown past this size.
const maxScratchBytes = 4 << 10

// append adds a record, which was encoded into s.record, to the journal, and returns
// its position. liveBytes is how much the change adds to the size of a snapshot.
func (s *shard) append(data []byte, liveBytes int64) uint64 {
	if cap(data) <= maxScratchBytes {
		s.record = data[:0]
	}
	return uint64(s.q.durable.log.Append(data, liveBytes))
}

// appendChange is append for a record that awaitSync must wait for.
func (s *shard) appendChange(data []byte, liveBytes int64) uint64 {
	position, last := s.append(data, liveBytes), &s.q.durable.lastChange
	for {
		if old := last.Load(); old >= position || last.CompareAndSwap(old, position) {
			return position
		}
	}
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

func (s *shard) logFinish(e *entry, state State, outcome []byte, forgetAt instant) {
	if s.q.durable != nil {
		s.appendFinish(e, state, outcome, forgetAt)
	}
}

func (s *shard) appendFinish(e *entry, state State, outcome []byte, forgetAt instant) {
	s.appendChange(record.AppendFinish(s.record, e.id, uint8(state), int64(forgetAt), outcome), finishingBytes(e)+int64(len(outcome)))
}

// logCancelGroup writes one record for the whole group, so that no crash leaves half of it.
func (s *shard) logCancelGroup(group string, forgetAt instant) {
	if s.q.durable != nil {
		s.appendChange(record.AppendCancelGroup(s.record, group, int64(forgetAt)), 0)
	}
}

func (s *shard) logPause(until instant) {
	if s.q.durable != nil {
		s.appendChange(record.AppendPause(s.record, int64(until)), 0)
	}
}

func (s *shard) logOpen(afterCrash bool, generation uint64) {
	if s.q.durable != nil {
		s.appendChange(record.AppendOpen(s.record, afterCrash, generation), 0)
	}
}

func (s *shard) logRemembered(id string, f *idset.Finished) {
	if s.q.durable != nil {
		data := record.AppendFinishedID(record.AppendRemembered(s.record, f.ForgetAt), []byte(id), f.State, f.Fingerprint, f.Outcome)
		s.appendChange(data, finishedBytes(1, len(id)+len(f.Outcome)))
	}
}

// logRemoved, logGrown and logForgotten only tell the journal how large a snapshot would be.

func (s *shard) logRemoved(e *entry) {
	if s.q.durable != nil {
		s.q.durable.log.AddLive(finishingBytes(e))
	}
}

func (s *shard) logGrown(bytes int64) {
	if s.q.durable != nil && bytes != 0 {
		s.q.durable.log.AddLive(bytes)
	}
}

func (s *shard) logForgotten(ids, idBytes int) {
	if s.q.durable != nil && ids > 0 {
		s.q.durable.log.AddLive(-finishedBytes(ids, idBytes))
	}
}

func submitRecord(b []byte, e *entry) []byte {
	x := e.readExtras()
	return record.AppendSubmit(b, &record.Payment{
		ID: e.id, Amount: e.amount, Currency: e.currency, Group: e.group(), Priority: int8(e.priority),
		Delay: x.delay, NotBefore: uint64(x.notBefore), Body: e.body, Headers: x.headers, SubmittedAt: int64(e.submittedAt),
	}, e.mutableState())
}

func updateRecord(b []byte, e *entry) []byte { return record.AppendUpdate(b, e.id, e.mutableState()) }

// mutableState is inlined, so its result stays on the caller's stack.
func (e *entry) mutableState() *record.MutableState {
	return &record.MutableState{
		State: uint8(e.state), Delivered: e.delivered, LastAttempt: e.lastAttempt, Deliveries: e.deliveries,
		At: int64(e.at), Reason: e.reason(), Generation: e.generation(),
	}
}

// Roughly what a record in a snapshot takes beyond its text. The estimates below
// only decide when to compact.
const (
	submitOverheadBytes   = 40
	rememberOverheadBytes = 10
)

func unfinishedBytes(e *entry) int64 {
	return int64(submitOverheadBytes + len(e.id) + len(e.currency) + len(e.group()) + len(e.body) + len(e.readExtras().headers) + len(e.reason()))
}

func finishedBytes(ids, idBytes int) int64 { return int64(ids*rememberOverheadBytes + idBytes) }

// finishingBytes is the change in a snapshot's size when e finishes.
func finishingBytes(e *entry) int64 { return finishedBytes(1, len(e.id)) - unfinishedBytes(e) }
