package peers

import "github.com/payq/payq/benchmarks/internal/load"

// An adapter moves one batch at a time, in the best way that its queue has.
type adapter interface {
	// send submits the ids, and returns once the queue has confirmed them all.
	send(ids load.IDs) error
	// take receives exactly n payments, and returns once their acks are confirmed.
	take(n int) (load.Checksum, error)
	Close() error
}

// adapted turns an adapter into a load.Contender.
type adapted struct{ adapter }

func (q adapted) Submit(ids load.IDs, batch int) error {
	for part := range ids.Batches(batch) {
		if err := q.send(part); err != nil {
			return err
		}
	}
	return nil
}

func (q adapted) Consume(n, batch int) (sum load.Checksum, err error) {
	for ; n > 0; n -= batch {
		received, err := q.take(min(n, batch))
		if err != nil {
			return 0, err
		}
		sum += received
	}
	return sum, nil
}

func (q adapted) Cycle(ids load.IDs, batch int) (sum load.Checksum, err error) {
	for part := range ids.Batches(batch) {
		if err := q.send(part); err != nil {
			return 0, err
		}
		received, err := q.take(part.Len())
		if err != nil {
			return 0, err
		}
		sum += received
	}
	return sum, nil
}
