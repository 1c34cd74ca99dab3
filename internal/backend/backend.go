// Package backend declares the interface that every payq backend implements: the
// queue in memory or on a journal, and the queue in PostgreSQL. The shared test
// suites, the stress harness and the benchmarks are all written against it.
package backend

import (
	"context"
	"io"
	"iter"
	"time"

	"github.com/payq/payq"
)

// Queue has every method of [payq.Queue].
type Queue interface {
	Released
	Additions
}

// Released has the methods of the first release. It can't grow, because the released
// PostgreSQL queue must go on implementing it.
type Released interface {
	Basic
	Extended
}

// Basic is a queue with leases and idempotent submits, and nothing more.
type Basic interface {
	Submit(ctx context.Context, p payq.Payment) error
	SubmitBatch(ctx context.Context, ps []payq.Payment) error
	Receive(ctx context.Context, opts ...payq.ReceiveOption) (payq.Message, error)
	TryReceive(ctx context.Context, opts ...payq.ReceiveOption) (payq.Message, error)
	ReceiveBatch(ctx context.Context, dst []payq.Message, opts ...payq.ReceiveOption) (int, error)
	Ack(ctx context.Context, id string, r payq.Receipt) error
	AckBatch(ctx context.Context, ms []payq.Message) error
	ChangeVisibility(ctx context.Context, id string, r payq.Receipt, d time.Duration) error
	Close() error
}

// Extended is what [Released] adds to [Basic]: retries, dead letters and inspection.
type Extended interface {
	Nack(ctx context.Context, id string, r payq.Receipt, delay time.Duration, reason string) error
	Postpone(ctx context.Context, id string, r payq.Receipt, delay time.Duration) error
	Reject(ctx context.Context, id string, r payq.Receipt, reason string) error
	Redrive(ctx context.Context, id string) error
	Cancel(ctx context.Context, id string) (payq.Status, error)
	CancelGroup(ctx context.Context, group string) (int, error)
	Lookup(ctx context.Context, id string) (payq.Status, error)
	List(ctx context.Context, state payq.State) iter.Seq2[payq.Status, error]
	Stats(ctx context.Context) (payq.Stats, error)
	WaitIdle(ctx context.Context) error
}

// Additions are the methods that came after the first release: results, waiting for
// one payment, listing a group, pausing, and moving a queue.
type Additions interface {
	AckResult(ctx context.Context, id string, r payq.Receipt, result string) error
	Resolve(ctx context.Context, id, result string) error
	Wait(ctx context.Context, id string) (payq.Status, error)
	ListGroup(ctx context.Context, group string) iter.Seq2[payq.Status, error]
	Pause(ctx context.Context, d time.Duration) error
	Resume(ctx context.Context) error
	Export(ctx context.Context, w io.Writer) error
	Import(ctx context.Context, r io.Reader) (added int, err error)
}
