package payq

import (
	"cmp"
	"context"
	"io"
	"math/bits"
	"slices"
	"time"

	"github.com/payq/payq/internal/export"
	"github.com/payq/payq/internal/idset"
	"github.com/payq/payq/internal/record"
)

// Export writes the queue's unfinished payments and finished ids to w as JSON Lines,
// which [Queue.Import] of any backend reads. Bodies, headers and results are included.
//
// Other calls keep working meanwhile, and no lock is held while w is written. Each id that
// the queue knows for the whole of the call appears exactly once, in a state that it had
// during the call, and each group's payments appear in order. Export still answers after
// [Queue.Close].
//
// After an error, what was written lacks its last line, and Import refuses it as cut short.
func (q *Queue) Export(ctx context.Context, w io.Writer) error {
	if err := q.enterToRead(ctx); err != nil {
		return err
	}
	generation, unfinished := q.totals()
	out, err := export.NewWriter(w, generation)
	if err != nil {
		return err
	}
	x := exporter{q: q, out: out, newest: map[*stripe]uint64{}, items: make([]exportItem, 0, unfinished+unfinished/8)}
	for _, g := range q.stripes {
		g.mu.Lock()
		x.newest[g] = g.joined
		g.mu.Unlock()
	}
	for _, s := range q.shards {
		if err := x.visit(ctx, s); err != nil {
			return err
		}
	}
	if err := x.writeItems(ctx); err != nil {
		return err
	}
	return out.Close()
}

// An exporter makes two passes. The first notes the ids of each shard's unfinished
// payments, and writes the shard's other ids. The second sorts the noted ids, and writes
// each as it is by then. So a payment that finishes meanwhile is neither missed nor repeated.
type exporter struct {
	q     *Queue
	out   *export.Writer
	items []exportItem
	// newest is the last member to join each stripe before the export. Later ones are left
	// out, because the first pass could find one of them and miss the one before it.
	newest map[*stripe]uint64
}

// An exportItem is an unfinished payment that the first pass found. The blocked ones sort
// last, in the order of their groups, and the others in the order of their delivery.
type exportItem struct {
	id    string
	at    instant // never if it was blocked
	order uint64
}

func (x *exporter) visit(ctx context.Context, s *shard) error {
	first := len(x.items)
	s.walk(func(e *entry) {
		if e.state == StateBlocked {
			x.items = append(x.items, exportItem{e.id, never, e.member.order})
		} else {
			x.items = append(x.items, exportItem{e.id, e.at, e.snapshotOrder()})
		}
	}, func() bool { return ctx.Err() == nil })
	noted := make(map[string]struct{}, len(x.items)-first)
	x.items = x.items[:first+len(slices.DeleteFunc(x.items[first:], func(item exportItem) bool {
		_, again := noted[item.id] // it was forgotten and accepted again during the walk
		noted[item.id] = struct{}{}
		return again
	}))]

	blocks := s.finishedBlocks()
	if err := x.q.awaitSync(ctx.Err()); err != nil {
		return err
	}
	for _, block := range blocks {
		if err := x.q.enterToRead(ctx); err != nil {
			return err
		}
		for id, finished := range block.All() {
			if _, ok := noted[string(id)]; ok {
				continue
			}
			line := finishedEntry(string(id), finished)
			if err := x.out.Write(&line); err != nil {
				return err
			}
		}
	}
	return nil
}

func (x *exporter) writeItems(ctx context.Context) error {
	slices.SortFunc(x.items, func(a, b exportItem) int { return cmp.Or(cmp.Compare(a.at, b.at), cmp.Compare(a.order, b.order)) })
	var lines []export.Entry
	for items := range slices.Chunk(x.items, linesPerSync) {
		lines = lines[:0]
		for _, item := range items {
			lines = x.appendEntry(lines, item)
		}
		if err := x.q.awaitSync(x.q.enterToRead(ctx)); err != nil {
			return err
		}
		for i := range lines {
			if err := x.out.Write(&lines[i]); err != nil {
				return err
			}
		}
	}
	return x.q.awaitSync(nil)
}

// On a journal, an export or an import waits for the disk once for this many lines.
const linesPerSync = 1024

// appendEntry describes a noted payment as it is now. It locks the payment's group, so
// that it can't see the rest of a group whose head a CancelGroup has just removed.
func (x *exporter) appendEntry(lines []export.Entry, item exportItem) []export.Entry {
	s := x.q.shardOf(item.id)
	var group groupLock
	defer group.promoteAndUnlock()
	s.mu.Lock()
	defer s.unlock()
	for {
		e, finished := s.find(item.id, s.fireDueTimers())
		switch {
		case e == nil && finished.State != 0:
			return append(lines, finishedEntry(item.id, finished))
		case e == nil, e.member != nil && e.member.order > x.newest[e.member.stripe()]:
			return lines
		case !group.lockStripeOrRetry(s, e):
			return append(lines, unfinishedEntry(e, item.at == never))
		}
	}
}

// unfinishedEntry describes a payment. wasBlocked says how the first pass found it.
func unfinishedEntry(e *entry, wasBlocked bool) export.Entry {
	x := e.readExtras()
	line := export.Entry{
		ID: e.id, State: e.state.String(), Amount: e.amount, Currency: e.currency, Group: e.group(),
		SubmittedAt: e.submittedAt.Wall(), Priority: int8(e.priority), Delay: x.delay,
		NotBefore: x.notBefore.time(), Body: export.Bytes(e.body), Headers: x.headers.Map(),
		Deliveries: e.deliveries, Delivered: e.delivered, Reason: e.reason(),
		LastAttempt: e.state == StateInFlight && e.lastAttempt,
	}
	if e.state != StateBlocked {
		line.At = e.at.Wall()
	}
	if wasBlocked && e.member != nil { // its id may have been forgotten, and reused without a group
		line.KeepBlocked()
	}
	return line
}

func finishedEntry(id string, f idset.Finished) export.Entry {
	s := finishedStatus(id, State(f.State), f.Outcome)
	line := export.Entry{
		ID: id, State: s.State.String(), Fingerprint: f.Fingerprint, Amount: s.Amount, Currency: s.Currency, Group: s.Group,
		SubmittedAt: s.SubmittedAt, Deliveries: int32(s.Deliveries), FinishedAt: s.FinishedAt, Result: export.Bytes(s.Result),
	}
	if f.ForgetAt != idset.Never {
		line.ForgetAt = instant(f.ForgetAt).Wall()
	}
	return line
}

// Import adds the payments and finished ids of an export, and returns how many it added,
// even with an error. A payment that was in flight is treated as if its lease had expired,
// and later leases have higher generations than the exported queue's. Import ignores
// Capacity, and doesn't carry a pause over.
//
// An id that the queue already knows as the same payment is skipped, so an import that
// was interrupted can be repeated. Import stops with [ErrConflict] at an id that the queue
// knows as another payment, at one that the export has finished and the queue hasn't, and at
// a dead letter whose group already has payments here. It stops with [ErrCorrupt] at a line
// that is damaged or missing, and a newer format gets [errors.ErrUnsupported].
//
// Each payment can be received as soon as it is added. Pause the queue to prevent that.
func (q *Queue) Import(ctx context.Context, r io.Reader) (added int, err error) {
	if err := q.enter(ctx); err != nil {
		return 0, err
	}
	in, err := export.NewReader(r)
	if err != nil {
		return 0, err
	}
	err = q.raiseGenerations(in.Generation)
	forgetTimes := forgetTimes{}
	for lines, unsyncedBytes := 1, 0; err == nil; lines++ {
		var line export.Entry
		if line, err = in.Next(); err != nil {
			break
		}
		var isNew bool
		if isNew, err = q.importEntry(ctx, &line, forgetTimes); isNew {
			added++
		}
		if unsyncedBytes += len(line.Body) + len(line.Result); lines%linesPerSync == 0 || unsyncedBytes > 4<<20 {
			unsyncedBytes, err = 0, q.awaitSync(err)
		}
	}
	if err == io.EOF { //nolint:errorlint // a failed read can wrap io.EOF, and must not pass for the end
		err = nil
	}
	return added, q.awaitSync(err)
}

// raiseGenerations puts all later leases above a generation. Its record is synced first,
// or a power cut could take the queue back below a generation that a lease has had.
func (q *Queue) raiseGenerations(generation uint64) error {
	first := q.shards[0]
	first.mu.Lock()
	err := q.stoppedErr()
	if err == nil {
		first.importedGeneration = max(first.importedGeneration, generation)
		first.logOpen(false, generation)
	}
	first.mu.Unlock()
	if err := q.awaitSync(err); err != nil {
		return err
	}
	for _, s := range q.shards {
		s.mu.Lock()
		s.generation = max(s.generation, generation)
		s.mu.Unlock()
	}
	return nil
}

// importEntry adds one line of an export, unless the queue knows its id.
func (q *Queue) importEntry(ctx context.Context, line *export.Entry, forgetTimes forgetTimes) (added bool, err error) {
	p := Payment{
		ID: line.ID, Amount: line.Amount, Currency: line.Currency, Group: line.Group, Priority: Priority(line.Priority),
		Delay: line.Delay, NotBefore: line.NotBefore, Body: string(line.Body), Headers: line.Headers,
	}
	sub := submission{stored: true, shard: q.shardOf(p.ID), hash: q.hasher.Hash(p.ID)}
	if !line.Finished() {
		if err := q.prepare(&sub, &p); err != nil {
			return false, err
		}
	}
	if sub.stripe != nil {
		sub.stripe.mu.Lock()
		defer sub.stripe.mu.Unlock()
	}
	s := sub.shard
	now := s.lockAndFireTimers()
	defer s.unlock()
	if err := q.enter(ctx); err != nil {
		return false, err
	}

	forgetAt := never
	if line.Finished() && !line.ForgetAt.IsZero() {
		if forgetAt = instantOf(line.ForgetAt); forgetAt <= now {
			return false, nil
		}
	}
	switch e, finished := s.find(p.ID, now); {
	case e != nil:
		return false, line.CheckKnown(e.fingerprint, false)
	case finished.State != 0:
		return false, line.CheckKnown(finished.Fingerprint, true)
	case s.ids.Full(s.slab.used):
		return false, errShardFull
	case line.Finished():
		s.importFinished(sub.hash, line, forgetTimes.share(forgetAt, now))
		return true, nil
	}
	err = s.importUnfinished(&sub, &p, line, now)
	return err == nil, err
}

func instantOf(t time.Time) instant { return instant(t.UnixNano()) }

func stateOf(line *export.Entry) State {
	return StateReady + State(slices.Index(stateNames[:], line.State))
}

func (s *shard) importFinished(hash idset.Hash, line *export.Entry, forgetAt instant) {
	f := idset.Finished{State: uint8(stateOf(line)), Fingerprint: line.Fingerprint, ForgetAt: int64(forgetAt)}
	if !line.FinishedAt.IsZero() {
		outcome := record.Outcome{
			FinishedAt: line.FinishedAt.UnixNano(), SubmittedAt: line.SubmittedAt.UnixNano(), Amount: line.Amount,
			Deliveries: line.Deliveries, Currency: line.Currency, Group: line.Group, Result: string(line.Result),
		}
		f.Outcome = outcome.Append(nil)
	}
	s.remember(hash, line.ID, &f)
	s.logRemembered(line.ID, &f)
}

// importUnfinished needs the stripe of the payment's group, if it has one.
func (s *shard) importUnfinished(sub *submission, p *Payment, line *export.Entry, now instant) error {
	line.EndLease(now.Wall(), ReasonExpired)
	behind := sub.stripe != nil && s.q.headOf(p.Group) != nil
	if behind {
		if err := line.CheckBehind(); err != nil {
			return err
		}
	}
	e := s.insert(sub, p, instantOf(line.SubmittedAt))
	e.deliveries, e.delivered = line.Deliveries, line.Delivered
	s.setReason(e, line.Reason)
	delayEnd := sub.notBefore
	if p.Delay != 0 {
		delayEnd = max(delayEnd, e.submittedAt.Add(p.Delay))
	}
	switch state, at := stateOf(line), instantOf(line.At); {
	case behind:
		s.enterState(e, StateBlocked, delayEnd)
	case state == StateBlocked:
		s.schedule(e, delayEnd, now)
	case state == StateDead, state == StateDelayed && at > now:
		s.enterState(e, state, at)
	default:
		s.enterState(e, StateReady, min(at, now))
	}
	if s.q.cfg.Capacity > 0 {
		s.q.unfinished.Add(1)
	}
	s.logSubmit(e)
	return nil
}

// forgetTimes are the times at which an import's finished ids are forgotten. Each distinct
// time costs every shard a block of memory, and PostgreSQL gives each id a time of its own.
type forgetTimes map[instant]bool

// share returns t if the import has few times so far. Otherwise it rounds t up, by less
// than a sixteenth of the time that is left, so that many ids share the result.
func (times forgetTimes) share(t, now instant) instant {
	if len(times) < 64 {
		times[t] = true
	}
	if t == never || times[t] {
		return t
	}
	step := instant(1) << max(bits.Len64(uint64(t-now))-5, 0)
	return (t + step - 1) / step * step
}
