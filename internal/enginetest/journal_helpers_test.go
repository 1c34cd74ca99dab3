package enginetest

import (
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/journal"
	"github.com/payq/payq/internal/journal/memfs"
)

const (
	journalDir      = "/data/queue"
	journalManifest = "payq.manifest"
	journalSegment  = "payq-0000000001.log"
	journalYear     = 365 * 24 * time.Hour
)

// bubbleEpoch is where the clock of every synctest bubble starts.
var bubbleEpoch = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)

// atClock runs test with the wall clock at since after bubbleEpoch. Two calls give
// two lives of a program, and the second may have the earlier clock.
func atClock(t *testing.T, since time.Duration, test func(*testing.T)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(since)
		test(t)
	})
}

// journaled is a queue on a journal, with verbs that must succeed.
type journaled struct {
	*payq.Queue
	t  *testing.T
	fs *memfs.FS // nil on real files
}

func adoptJournal(t *testing.T, q *payq.Queue, fs *memfs.FS) journaled {
	t.Cleanup(func() {
		assert.NoError(t, q.Close())
		assert.NoError(t, engine.Audit(q))
	})
	return journaled{q, t, fs}
}

func openJournalWith(t *testing.T, fs *memfs.FS, cfg payq.Config, opts journal.Options) journaled {
	t.Helper()
	opts.FS = fs
	q, err := engine.Open(journalDir, cfg, opts)
	require.NoError(t, err)
	return adoptJournal(t, q, fs)
}

func openJournal(t *testing.T, fs *memfs.FS, cfg payq.Config) journaled {
	t.Helper()
	return openJournalWith(t, fs, cfg, journal.Options{})
}

func openRealJournal(t *testing.T, dir string, cfg payq.Config) journaled {
	t.Helper()
	q, err := payq.Open(dir, cfg)
	require.NoError(t, err)
	return adoptJournal(t, q, nil)
}

// The three ways to stop. Each returns the files that the next Open finds.

func (q journaled) closed() *memfs.FS {
	require.NoError(q.t, q.Close())
	return q.fs.PowerCut(nil)
}

func (q journaled) killed() *memfs.FS { return memfs.FromFiles(q.fs.Files()) }

func (q journaled) powerCut() *memfs.FS { return q.fs.PowerCut(nil) }

var journalStops = map[string]func(journaled) *memfs.FS{
	"closed":    journaled.closed,
	"killed":    journaled.killed,
	"power cut": journaled.powerCut,
}

// compacted returns a copy of a journal in which a snapshot has replaced every
// record, and which still shows how it stopped.
func compacted(t *testing.T, fs *memfs.FS) *memfs.FS {
	t.Helper()
	fs = memfs.FromFiles(fs.Files())
	require.NoError(t, compact(journalDir, fs))
	return fs
}

// afterEveryStop runs before, stops the queue that it returns in each way, and gives
// after the files, both as they are and compacted.
func afterEveryStop(t *testing.T, before func(*testing.T) journaled, after func(*testing.T, *memfs.FS)) {
	for name, stop := range journalStops {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { after(t, stop(before(t))) })
		})
		t.Run(name+" and compacted", func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { after(t, compacted(t, stop(before(t)))) })
		})
	}
}

// journalPayment makes a payment whose group is the part of its id before a slash.
func journalPayment(id string) payq.Payment {
	p := payq.Payment{ID: id, Amount: 100, Currency: "EUR", Body: "body of " + id}
	if group, _, grouped := strings.Cut(id, "/"); grouped {
		p.Group = group
	}
	return p
}

func delayedJournalPayment(id string, delay time.Duration) payq.Payment {
	p := journalPayment(id)
	p.Delay = delay
	return p
}

func (q journaled) put(ps ...payq.Payment) {
	q.t.Helper()
	for _, p := range ps {
		require.NoError(q.t, q.Submit(q.t.Context(), p))
	}
}

func (q journaled) submit(ids ...string) {
	q.t.Helper()
	for _, id := range ids {
		q.put(journalPayment(id))
	}
}

// take receives the payment with this id, which must be the next of its group or of the queue.
func (q journaled) take(id string, opts ...payq.ReceiveOption) payq.Message {
	q.t.Helper()
	if group := journalPayment(id).Group; group != "" {
		opts = append(opts, payq.FromGroup(group))
	}
	m, err := q.TryReceive(q.t.Context(), opts...)
	require.NoError(q.t, err)
	require.Equal(q.t, id, m.ID)
	return m
}

func (q journaled) complete(id string) payq.Message {
	q.t.Helper()
	m := q.take(id)
	require.NoError(q.t, q.Ack(q.t.Context(), id, m.Receipt))
	return m
}

func (q journaled) nack(id string, delay time.Duration, reason string) {
	q.t.Helper()
	require.NoError(q.t, q.Nack(q.t.Context(), id, q.take(id).Receipt, delay, reason))
}

func (q journaled) reject(id, reason string) {
	q.t.Helper()
	require.NoError(q.t, q.Reject(q.t.Context(), id, q.take(id).Receipt, reason))
}

// drain completes all that is or becomes ready, and returns the ids in order.
func (q journaled) drain() (ids []string) {
	q.t.Helper()
	for {
		m, err := q.TryReceive(q.t.Context())
		if errors.Is(err, payq.ErrEmpty) {
			return ids
		}
		require.NoError(q.t, err)
		require.NoError(q.t, q.Ack(q.t.Context(), m.ID, m.Receipt))
		ids = append(ids, m.ID)
	}
}

// status is Lookup, with the zero Status for an unknown id.
func (q journaled) status(id string) payq.Status {
	status, err := q.Lookup(q.t.Context(), id)
	if err != nil && !errors.Is(err, payq.ErrNotFound) {
		require.NoError(q.t, err)
	}
	return statusInUTC(status)
}

// statusInUTC makes statuses from different lives of a queue comparable.
func statusInUTC(s payq.Status) payq.Status {
	s.SubmittedAt, s.VisibleAt, s.DiedAt = s.SubmittedAt.UTC(), s.VisibleAt.UTC(), s.DiedAt.UTC()
	return s
}

func (q journaled) stats() payq.Stats {
	q.t.Helper()
	stats, err := q.Stats(q.t.Context())
	require.NoError(q.t, err)
	return stats
}

// unfinished returns every unfinished payment, by id.
func (q journaled) unfinished() map[string]payq.Status {
	all := map[string]payq.Status{}
	for state := payq.StateReady; state <= payq.StateDead; state++ {
		for status, err := range q.List(q.t.Context(), state) {
			if err != nil {
				require.NoError(q.t, err)
			}
			all[status.ID] = statusInUTC(status)
		}
	}
	return all
}

// holdUp makes every such op on a segment wait for its result, which is nil once the channel is closed.
func holdUp(fs *memfs.FS, op memfs.Op) chan<- error {
	result := make(chan error)
	fs.SetHook(func(o memfs.Op, name string) error {
		if o == op && strings.HasSuffix(name, ".log") {
			return <-result
		}
		return nil
	})
	return result
}

// beginCall starts a call, and lets it run until it returns or blocks. It needs a bubble.
func beginCall(call func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	synctest.Wait()
	return result
}

// journalRecords returns the records of a journal, and leaves its files alone.
func journalRecords(t testing.TB, files map[string][]byte) (records [][]byte) {
	log, _, err := journal.Open(journalDir, journal.Options{FS: memfs.FromFiles(files)}, func(_ int, record []byte) error {
		records = append(records, append([]byte(nil), record...))
		return nil
	})
	require.NoError(t, err)
	require.NoError(t, log.Close())
	return records
}
