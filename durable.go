package payq

// This file writes a queue to its journal: first the record of each change, and then the
// snapshot with which a compaction replaces those records. replay.go reads them back.

import (
	"cmp"
	"slices"
	"sync/atomic"

	"github.com/payq/payq/internal/idset"
	"github.com/payq/payq/internal/journal"
	"github.com/payq/payq/internal/record"
)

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
func (d *durable) awaitDeliveries(r *receive) error {
	if err := d.log.WaitSynced(journal.Position(r.readyPosition)); err != nil {
		return err
	}
	return d.log.WaitWritten(journal.Position(r.leasePosition))
}

// A shard reuses the buffer in which it encodes records, unless that has grown past this size.
const maxScratchBytes = 4 << 10

// keepScratch keeps the buffer of a record that was encoded into s.record, and returns the record.
func (s *shard) keepScratch(data []byte) []byte {
	if cap(data) <= maxScratchBytes {
		s.record = data[:0]
	}
	return data
}

// appendChange adds a record that awaitSync must wait for to the journal, and returns its
// position. liveBytes is how much the change adds to the size of a snapshot.
func (s *shard) appendChange(data []byte, liveBytes int64) uint64 {
	position := s.q.durable.log.Append(s.keepScratch(data), liveBytes)
	s.q.durable.noteChange(position)
	return uint64(position)
}

// noteChange makes awaitSync wait for the record at a position.
func (d *durable) noteChange(position journal.Position) {
	for {
		if old := d.lastChange.Load(); old >= uint64(position) || d.lastChange.CompareAndSwap(old, uint64(position)) {
			return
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

// logDeliveries records the leases of r's messages from index first on, which the shard
// has granted in this hold of its mutex.
func (s *shard) logDeliveries(r *receive, first int) {
	if s.q.durable != nil {
		s.appendDeliveries(r, first)
	}
}

func (s *shard) appendDeliveries(r *receive, first int) {
	ms := r.dst[first:r.taken]
	last := s.q.durable.log.AppendEach(len(ms), func(i int) ([]byte, int64) {
		return s.keepScratch(updateRecord(s.record, s.slab.at(ms[i].Receipt.slot()))), 0
	})
	r.leasePosition = max(r.leasePosition, uint64(last))
}

// logAcks is logFinish for the acks of messages whose leases are live.
func (s *shard) logAcks(ms []Message, forgetAt instant) {
	if d := s.q.durable; d != nil {
		d.noteChange(d.log.AppendEach(len(ms), func(i int) ([]byte, int64) {
			e := s.slab.at(ms[i].Receipt.slot())
			return s.keepScratch(record.AppendFinish(s.record, e.id, uint8(StateCompleted), int64(forgetAt), nil)), finishingBytes(e)
		}))
	}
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

// writeSnapshot is a journal.SnapshotFunc. It locks one shard at a time, briefly, and
// emits only while it holds no lock.
//
// A compaction replaces the journal's old files with a snapshot of the live queue. Calls
// go on while the snapshot is taken, so it shows each payment at a different moment. A
// replay still ends in exactly the live state, because of how the log overlaps it:
//
//	old files │ overlap: changes made while the snapshot is taken │ SnapshotEnd │ later changes
//	          └ the journal starts a new segment, and calls writeSnapshot
//
// There are four parts to the argument:
//
//  1. A payment with no record in the overlap didn't change, so the snapshot has it as it
//     is. Entries never move, so the walk meets it once.
//  2. A payment with records in the overlap is set right by them. A record gives the whole
//     outcome, so applying it to a later state does no harm: a submit replaces whatever
//     has its id, and an update replaces all of the mutable state.
//  3. A payment that finished before the walk reached it is missing, and the replay skips
//     its records. The finished ids are read after the payments, so its id is among them.
//     If both are in the snapshot, the payment wins, and the overlap finishes it.
//  4. Payments are written in the order of their last records, and the blocked ones last,
//     in the order of their groups. The overlap then moves to the back of a ready list or
//     a group just those payments that went there in the live queue.
//
// The journal syncs the whole overlap before it uses the snapshot.
func (q *Queue) writeSnapshot(emit func(data []byte) error) error {
	// A CancelGroup whose record is in the old files may still be removing its payments.
	q.awaitStripes()
	generation, unfinished := q.totals()
	if err := emit(record.AppendSnapshotBegin(nil, generation)); err != nil {
		return err
	}
	// The call of totals has waited for any Pause whose record is in the old files.
	if until := q.pausedUntil.Load(); until != 0 {
		if err := emit(record.AppendPause(nil, until)); err != nil {
			return err
		}
	}
	if err := q.writeUnfinished(unfinished, emit); err != nil {
		return err
	}
	if err := q.writeFinished(emit); err != nil {
		return err
	}
	q.durable.log.Append(record.AppendSnapshotEnd(nil), 0)
	return nil
}

// totals locks each shard in turn, and returns the highest generation and the number of
// unfinished payments.
func (q *Queue) totals() (generation uint64, unfinished int) {
	for _, s := range q.shards {
		s.mu.Lock()
		generation, unfinished = max(generation, s.generation, s.importedGeneration), unfinished+s.slab.used
		s.mu.Unlock()
	}
	return generation, unfinished
}

// finishedBlocks locks the shard, and returns its finished ids, which can be read without the lock.
func (s *shard) finishedBlocks() []idset.Block {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ids.Blocks(int64(s.q.clock.Now()))
}

// A snapshotItem is where the snapshot saw a payment, and its place in the snapshot's order.
type snapshotItem struct {
	order uint64
	shard uint32
	slot  slot
}

// snapshotOrder puts blocked entries behind all others, and so behind their groups' heads.
func (e *entry) snapshotOrder() uint64 {
	switch e.state {
	case StateBlocked:
		return 1<<63 | e.member.order
	case StateInFlight:
		return e.generation() // leases with equal deadlines end in this order
	default:
		return e.readyPosition()
	}
}

func (q *Queue) writeUnfinished(expected int, emit func(data []byte) error) error {
	items := make([]snapshotItem, 0, expected+expected/8)
	for _, s := range q.shards {
		// Pages that the shard adds meanwhile hold only payments of the overlap.
		var err error
		s.walk(func(e *entry) { items = append(items, snapshotItem{e.snapshotOrder(), s.number, e.slot}) }, func() bool {
			err = emit(nil)
			return err == nil
		})
		if err != nil {
			return err
		}
	}
	slices.SortFunc(items, func(a, b snapshotItem) int {
		if q.stoppedErr() != nil {
			return 0 // ends a long sort quickly, so that Close doesn't wait for it
		}
		return cmp.Compare(a.order, b.order)
	})
	if err := q.stoppedErr(); err != nil {
		return err
	}

	var data []byte
	for _, item := range items {
		s := q.shards[item.shard]
		data = data[:0]
		s.mu.Lock()
		// If the slot has another payment by now, the overlap has its submit.
		if e := s.slab.find(item.slot); e != nil && e.state != 0 {
			data = submitRecord(data, e)
		}
		s.mu.Unlock()
		if err := emit(data); err != nil {
			return err
		}
	}
	return nil
}

func (q *Queue) writeFinished(emit func(data []byte) error) error {
	var data []byte
	for _, s := range q.shards {
		for _, block := range s.finishedBlocks() {
			data = record.AppendRemembered(data[:0], block.ForgetAt)
			for id, finished := range block.All() {
				data = record.AppendFinishedID(data, id, finished.State, finished.Fingerprint, finished.Outcome)
			}
			if err := emit(data); err != nil {
				return err
			}
		}
	}
	return nil
}
