package postgres

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/spec"
)

// outcomePollInterval is the pause between a handle's queries for its callers of Wait.
// They poll because an ack is announced to nobody, and so costs nothing for their sake.
const outcomePollInterval = 30 * time.Millisecond

// Wait returns a payment's status as soon as it is finished or dead, whichever handle
// brought that about. An unknown id gets [payq.ErrNotFound]. All of a handle's waiters
// share one query, which runs about thirty times a second, and none holds a connection.
func (q *Queue) Wait(ctx context.Context, id string) (payq.Status, error) {
	if err := cmp.Or(q.enter(ctx), spec.CheckName("ID", id)); err != nil {
		return payq.Status{}, err
	}
	var found statusRow
	err := q.untilClosed(ctx, func(ctx context.Context) error {
		for {
			err := q.queryAfterExpiry(ctx, func() (_ seqRange, _ bool, err error) {
				found, err = q.lookups.do(ctx, struct{}{}, statusRow{Status: payq.Status{Payment: payq.Payment{ID: id}}})
				return only(found.seq), found.lapsed, err
			})
			switch {
			case err != nil:
				return err
			case found.ID == "":
				return spec.NotFound(id)
			case found.State == payq.StateDead || !isUnfinished(found.State):
				return nil
			}
			seq := found.seq
			found = statusRow{} // a waiter must not keep a Body alive
			if err := q.outcomes.await(ctx, q, seq); err != nil {
				return err
			}
		}
	})
	if err != nil {
		return payq.Status{}, err
	}
	found.Headers = maps.Clone(found.Headers) // other waiters may have got the same row
	return found.Status, nil
}

// lookupShared replaces each request with the status of its ID, or with the zero value if that is unknown.
func (q *Queue) lookupShared(ctx context.Context, conn *pgx.Conn, _ struct{}, requests []statusRow) error {
	byID := make(map[string]statusRow, len(requests))
	for i := range requests {
		byID[requests[i].ID] = statusRow{}
	}
	exec := func(ctx context.Context, c call) error { return q.db.runOn(ctx, conn, c, waitUnlimited) }
	rows, err := q.statuses(ctx, exec, "payq_lookup_many", slices.Collect(maps.Keys(byID)))
	for i := range rows {
		byID[rows[i].ID] = rows[i]
	}
	for i := range requests {
		requests[i] = byID[requests[i].ID]
	}
	return err
}

// An outcomePoller asks the server, for all of a handle's callers of Wait at once,
// which of their payments are finished or dead. It runs only while there are waiters.
type outcomePoller struct {
	mu      sync.Mutex
	waiters map[int64]map[signal]bool // by their payment's seq; nil unless the poller is running
}

// await returns nil once the payment may be finished or dead.
func (p *outcomePoller) await(ctx context.Context, q *Queue, seq int64) error {
	woken := newSignal()
	p.mu.Lock()
	if p.waiters == nil {
		p.waiters = map[int64]map[signal]bool{}
		q.goroutines.start(func() { p.run(q) })
	}
	if p.waiters[seq] == nil {
		p.waiters[seq] = map[signal]bool{}
	}
	p.waiters[seq][woken] = true
	p.mu.Unlock()

	select {
	case <-woken:
	case <-ctx.Done():
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.waiters[seq], woken)
	if len(p.waiters[seq]) == 0 {
		delete(p.waiters, seq)
	}
	return ctx.Err()
}

func (p *outcomePoller) run(q *Queue) {
	for q.goroutines.sleep(outcomePollInterval) {
		p.mu.Lock()
		seqs := slices.Sorted(maps.Keys(p.waiters))
		if len(seqs) == 0 {
			p.waiters = nil
		}
		p.mu.Unlock()
		if len(seqs) == 0 {
			return
		}

		var ended []int64
		if err := q.runInBackground(call{"payq_ended", []any{q.number, seqs}, into(&ended)}); err != nil {
			ended = seqs // each waiter then looks for itself, and reports the outage if there is one
		}
		p.mu.Lock()
		for _, seq := range ended {
			for woken := range p.waiters[seq] {
				woken.send()
			}
		}
		p.mu.Unlock()
	}
}
