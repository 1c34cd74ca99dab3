package payq

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/payq/payq/internal/cpu"
	"github.com/payq/payq/internal/spec"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// queueOf returns an audited queue of one shard, with this many payments ready.
func queueOf(t *testing.T, payments int) *Queue {
	t.Helper()
	q, err := New(Config{Shards: 1})
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, q.Close())
		assert.NoError(t, q.audit())
	})
	for i := range payments {
		require.NoError(t, q.Submit(t.Context(), Payment{ID: fmt.Sprint("pay_", i), Amount: 1}))
	}
	return q
}

func TestSweeperHearsOfATimerThatAReceiverSawFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := queueOf(t, 0)
		synctest.Wait() // the sweeper sleeps, with no alarm

		// A call sets a timer, and between its two steps a receiver ends fireTimers.
		s := q.shards[0]
		due := q.clock.Now().Add(time.Second)
		s.due.Store(int64(due))
		q.raiseDue()
		q.sweeper.wakeBy(due, never)

		time.Sleep(2 * time.Second)
		assert.EqualValues(t, never, s.due.Load(), "the sweeper has visited the shard")
	})
}

func TestReceiptsWithAnyOtherGenerationOrPlaceAreStale(t *testing.T) {
	q := queueOf(t, 2)
	m, err := q.Receive(t.Context())
	require.NoError(t, err)
	live := spec.Receipt(m.Receipt)
	batch := []Message{m, m}
	for _, generation := range []uint64{0, live.Generation() - 1, live.Generation(), live.Generation() + 1, 1<<63 - 1} {
		for _, place := range []uint64{live.Place(), 0, live.Place() + 1, pageEntries + 1, 1<<32 - 1, 1 << 32, 1<<64 - 1} {
			m.Receipt = Receipt(spec.NewReceipt(live.Issuer(), generation, place))
			batch = append(batch, m)
		}
	}
	batch[1], batch[2] = batch[2], batch[1] // an edited one follows the live one in its run

	var refused *BatchError
	require.ErrorAs(t, q.AckBatch(t.Context(), batch), &refused)
	assert.NoError(t, refused.Errs[0])
	for _, err := range refused.Errs[1:] {
		assert.ErrorIs(t, err, ErrStaleReceipt)
	}
}

func TestBatchTakesNoPaymentTwiceWhenItsLeasesEndMidway(t *testing.T) {
	q := queueOf(t, maxPerLockHold+1)
	dst := make([]Message, 10*maxPerLockHold)
	n, err := q.ReceiveBatch(t.Context(), dst, WithVisibility(time.Nanosecond))
	require.NoError(t, err)
	for _, m := range dst[:n] {
		require.Equal(t, 1, m.Deliveries, m.ID)
	}
}

func TestBatchKeepsItsOrderWhereShardsShareABucket(t *testing.T) {
	q, err := New(Config{Shards: maxShards})
	require.NoError(t, err)
	defer func() { assert.NoError(t, q.Close()) }()
	const ids, repeatAfter = 1000, 10
	var ps []Payment
	for first := 0; first < ids; first += repeatAfter {
		for i := range 2 * repeatAfter {
			ps = append(ps, Payment{ID: fmt.Sprint("pay_", first+i%repeatAfter), Amount: int64(1 + i/repeatAfter)})
		}
	}

	var refused *BatchError
	require.ErrorAs(t, q.SubmitBatch(t.Context(), ps), &refused)
	for i, p := range ps {
		if p.Amount == 1 {
			require.NoError(t, refused.Errs[i])
		} else {
			require.ErrorIs(t, refused.Errs[i], ErrConflict)
		}
	}
	stats, err := q.Stats(t.Context())
	require.NoError(t, err)
	assert.Equal(t, ids, stats.Ready)
	assert.NoError(t, q.audit())
}

func TestListEndsWhileItsLoopSubmitsMore(t *testing.T) {
	const payments = 1000
	q := queueOf(t, payments)
	listed := 0
	for _, err := range q.List(t.Context(), StateReady) {
		require.NoError(t, err)
		require.NoError(t, q.Submit(t.Context(), Payment{ID: fmt.Sprint("new_", listed), Amount: 1}))
		listed++
		require.Less(t, listed, 2*payments)
	}
	assert.GreaterOrEqual(t, listed, payments)
}

func TestHotStructuresKeepToCacheLines(t *testing.T) {
	if unsafe.Sizeof(uintptr(0)) != 8 {
		t.Skip("the padding is laid out for 64 bits")
	}
	const line = uintptr(cpu.CacheLine)
	q, err := New(Config{Shards: 7})
	require.NoError(t, err)
	defer func() { require.NoError(t, q.Close()) }()

	assert.Equal(t, 2*line, unsafe.Sizeof(entry{}))
	assert.GreaterOrEqual(t, unsafe.Sizeof(cursor{})-unsafe.Sizeof(cursor{}.steps), line, "no two cursors share a line")
	assert.Equal(t, line, unsafe.Sizeof(stripe{}))
	assert.Zero(t, uintptr(unsafe.Pointer(q.stripes[0]))%line)
	for _, s := range q.shards {
		assert.GreaterOrEqual(t, unsafe.Offsetof(s.mu)-unsafe.Offsetof(s.ids)-unsafe.Sizeof(s.ids), line, "what is read without the mutex shares no line with it")
		b := slab{}
		assert.Zero(t, uintptr(unsafe.Pointer(b.alloc()))%line)
	}
}
