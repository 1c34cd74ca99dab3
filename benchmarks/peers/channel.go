package peers

import "github.com/payq/payq/benchmarks/internal/load"

// channel shows the least that a queue can cost. It carries only ids, has no leases
// or acks, and doesn't remember an id.
type channel chan string

// newChannel has room for the standing backlog and every goroutine's batch.
func newChannel() channel { return make(channel, 4*load.Backlog) }

func (q channel) send(ids load.IDs) error {
	for i := range ids.Len() {
		q <- ids.At(i)
	}
	return nil
}

func (q channel) take(n int) (sum load.Checksum, err error) {
	for range n {
		sum += load.ChecksumOf(<-q)
	}
	return sum, nil
}

// Close wakes no waiter. That is safe because a channel can't fail or lose an id,
// and the select that it would need would slow the channel down.
func (channel) Close() error { return nil }
