package heartbeat

import (
	"context"
	"errors"
	"math"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/payq/payq"
)

const length = 9 * time.Second

type renewerFunc func(ctx context.Context) error

func (f renewerFunc) ChangeVisibility(ctx context.Context, _ string, _ payq.Receipt, _ time.Duration) error {
	return f(ctx)
}

// keep keeps a lease, which has the given time left, for a minute or until it is lost.
func keep(left time.Duration, q renewerFunc) (held time.Duration, lost bool, err error) {
	start := time.Now()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute+time.Millisecond)
	defer cancel()
	err = Lease{Length: length, Deadline: start.Add(left)}.Keep(context.Background(), q, ctx.Done(), cancel)
	return time.Since(start), errors.Is(ctx.Err(), context.Canceled), err
}

func TestKeepRenewsEveryThirdOfTheLease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		last := time.Now()
		_, lost, err := keep(length, func(ctx context.Context) error {
			deadline, _ := ctx.Deadline()
			require.Equal(t, length/3, time.Since(last))
			require.Equal(t, length/2, deadline.Sub(last), "a first try leaves half of the lease for others")
			last = time.Now()
			return nil
		})
		require.NoError(t, err)
		require.False(t, lost)
	})
}

func TestKeepOutlastsSilentConnectionsAndASlowServer(t *testing.T) {
	for name, latencies := range map[string][]time.Duration{
		"two silent connections": {time.Hour, time.Hour, 0},
		"a slow server":          {length / 4, length / 4},
	} {
		synctest.Test(t, func(t *testing.T) {
			tries := 0
			_, lost, _ := keep(length, func(ctx context.Context) error {
				Sleep(ctx.Done(), latencies[tries%len(latencies)])
				tries++
				return ctx.Err()
			})
			require.False(t, lost, name)
		})
	}
}

func TestNoRenewalOutlastsTheLease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		held, lost, _ := keep(length, func(ctx context.Context) error {
			<-ctx.Done()
			return ctx.Err()
		})
		require.True(t, lost)
		require.Equal(t, length, held)
	})
}

func TestKeepReportsALoss(t *testing.T) {
	for answer, want := range map[error]time.Duration{
		payq.ErrStaleReceipt: length / 3,
		payq.ErrClosed:       length / 3,
		payq.ErrStorage:      length / 3,
		payq.ErrUnavailable:  length,
	} {
		synctest.Test(t, func(t *testing.T) {
			held, lost, err := keep(length, func(context.Context) error { return answer })
			require.ErrorIs(t, err, answer)
			require.True(t, lost)
			require.Equal(t, want, held)
		})
	}
}

func TestKeepDoesNotRenewALeaseThatIsOver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		held, lost, err := keep(0, func(context.Context) error { return errors.New("renewed") })
		require.NoError(t, err)
		require.True(t, lost)
		require.Zero(t, held)
	})
}

func TestMarginIsShorterThanAnyLease(t *testing.T) {
	for _, length := range []time.Duration{1, 2, 3, time.Second, math.MaxInt64} {
		margin := (&Lease{Length: length}).Margin()
		require.Less(t, margin, length)
		require.GreaterOrEqual(t, margin, time.Duration(0))
	}
}

func TestRetryRepeatsOnlyUnavailableCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		answers := []error{payq.ErrUnavailable, payq.ErrUnavailable, payq.ErrFull, nil}
		call := func() (err error) {
			err, answers = answers[0], answers[1:]
			return err
		}
		require.ErrorIs(t, Retry(t.Context(), call(), call), payq.ErrFull)
		require.Len(t, answers, 1)
	})
}

func TestRetryPausesAndEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		start, last := time.Now(), time.Now()
		err := Retry(ctx, payq.ErrUnavailable, func() error {
			require.GreaterOrEqual(t, time.Since(last), firstPause/2)
			require.LessOrEqual(t, time.Since(last), longestPause)
			last = time.Now()
			return payq.ErrUnavailable
		})
		require.ErrorIs(t, err, payq.ErrUnavailable)
		require.Equal(t, time.Minute, time.Since(start))
	})
}
