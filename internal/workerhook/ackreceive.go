package workerhook

import (
	"context"

	"github.com/payq/payq"
)

// AckReceive acks a payment and leases the next one in a single call, on a backend where
// each call costs a round trip and a commit.
//
// It acks m, with result unless that is nil, and returns the error that Ack or AckResult
// would. Unless intake has ended, it may also lease a payment that is ready, which it returns
// even if the receipt was stale. It never waits for one, and nil doesn't mean that none is ready.
type AckReceive func(ctx, intake context.Context, m *payq.Message, result *string) (next *payq.Message, err error)

// AckReceiveFor returns the AckReceive that receives from a queue with these options, or nil
// if there is none. Package postgres replaces it during initialization.
//
// It is a hook and not a method. A type that embeds a queue would inherit a method, and
// the worker would then bypass that type's own Ack and Receive.
var AckReceiveFor = func(any, []payq.ReceiveOption) AckReceive { return nil }
