// Package outcome lets a handler that acks its own payment, such as postgres's
// Transactional, read the result that its function gave to worker.SetResult.
//
// Other modules import this package, so it may only grow.
package outcome

import "context"

// Key is the context key of a [Holder].
type Key struct{}

// Holder keeps the result of one call of a handler.
type Holder interface {
	// Result returns the latest result, and whether one was set.
	Result() (result string, set bool)
}

// Result returns the result that the handler with this context has set. An empty
// result that was set still calls for AckResult. Outside a handler, set is false.
func Result(ctx context.Context) (result string, set bool) {
	if holder, ok := ctx.Value(Key{}).(Holder); ok {
		return holder.Result()
	}
	return "", false
}
