package journal_test

import (
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/payq/payq/internal/journal"
	"github.com/payq/payq/internal/journal/memfs"
	"github.com/payq/payq/internal/spec"
)

const slack = 2000

func compacting(fs *memfs.FS) journal.Options {
	return journal.Options{FS: fs, SegmentBytes: 500, SlackBytes: slack, NewFold: newTable}
}

func folded(t testing.TB, records []string) table {
	t.Helper()
	state := table{}
	for _, record := range records {
		require.NoError(t, state.Apply(1, []byte(record)))
	}
	return state
}

func overwrite(t *testing.T, log *journal.Log, times int) {
	for i := range times {
		commit(t, log, fmt.Sprint("counter=", i+1))
		synctest.Wait()
	}
}

func TestDiskUseFollowsTheLiveState(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fs := memfs.New()
		log, _, _ := open(t, compacting(fs))
		commit(t, log, "old=kept")
		overwrite(t, log, 300)
		require.Greater(t, fs.Bytes(), int64(3*slack), "nothing is compacted before AddLive")
		log.AddLive(40)
		for range 100 {
			overwrite(t, log, 10)
			require.Less(t, fs.Bytes(), int64(2*slack))
		}
		assert.Equal(t, table{"old": "kept", "counter": "10"}, folded(t, replayed(t, fs.PowerCut(nil))))
	})
}

func TestSpaceComesBackWithoutTrafficWhateverTheEstimate(t *testing.T) {
	for _, perRecord := range []int64{1, 200, 1000} { // 200 is about right
		synctest.Test(t, func(t *testing.T) {
			fs := memfs.New()
			opts := compacting(fs)
			var compactions atomic.Int32
			opts.NewFold = func() journal.Fold {
				compactions.Add(1)
				return table{}
			}
			log, _, _ := open(t, opts)
			log.AddLive(0)
			for i := range 500 {
				log.Append(fmt.Appendf(nil, "%d=%s", i, strings.Repeat("x", 190)), perRecord)
				synctest.Wait()
			}
			assert.Less(t, compactions.Load(), int32(10), "a low estimate must not compact over and over")

			// Nobody waits for these records, and the estimate drops only after them.
			for i := range 500 {
				log.Append(fmt.Appendf(nil, "%d=", i), 0)
			}
			synctest.Wait()
			log.AddLive(-500 * perRecord)
			synctest.Wait()
			assert.Less(t, fs.Bytes(), int64(slack))
		})
	}
}

func TestCommitsGoOnDuringACompaction(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fs := memfs.New()
		log, _, _ := open(t, compacting(fs))
		pass := gate(fs, memfs.Sync, ".snapshot")
		log.AddLive(0)
		overwrite(t, log, 400)
		require.Greater(t, fs.Bytes(), int64(4*slack))
		close(pass)
		synctest.Wait()
		assert.Less(t, fs.Bytes(), int64(slack))
		assert.Equal(t, table{"counter": "400"}, folded(t, replayed(t, fs.PowerCut(nil))))
	})
}

func TestCloseAbandonsACompactionUnlessItWasDueAtOpen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fs := memfs.New()
		log, _, _ := open(t, compacting(fs))
		pass := gate(fs, memfs.Create, ".snapshot")
		log.AddLive(0)
		overwrite(t, log, 400)
		go func() { assert.NoError(t, log.Close()) }()
		synctest.Wait()
		close(pass)
		require.NoError(t, log.Close())
		for name := range fs.Files() {
			assert.NotContains(t, name, "snapshot")
		}

		log, records, clean := open(t, compacting(fs))
		assert.Len(t, records, 400)
		assert.True(t, clean)
		log.AddLive(0)
		require.NoError(t, log.Close())
		assert.Equal(t, []string{"counter=400"}, replayed(t, fs))
	})
}

func TestACompactionThatMeetsABadRecordFailsTheLogAndDeletesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fs := memfs.New()
		log, _, _ := open(t, compacting(fs))
		commit(t, log, "nonsense")
		overwrite(t, log, 200)
		log.AddLive(0)
		synctest.Wait()
		err := log.WaitSynced(log.Append([]byte("a=1"), 0))
		assert.ErrorIs(t, err, spec.ErrStorage)
		assert.ErrorIs(t, err, spec.ErrCorrupt)
		assert.Len(t, replayed(t, fs.PowerCut(nil)), 201)
	})
}
