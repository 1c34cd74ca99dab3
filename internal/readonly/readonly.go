// Package readonly lets the payq command look at a journal without changing it.
//
// Another module imports this package, so it may only grow.
package readonly

import "context"

// Register is how package payq supplies the function behind Open. That package imports
// this one, so its *Queue can only be named here as a type parameter.
func Register[Queue any](open func(ctx context.Context, dir string) (Queue, error)) {
	registered = open
}

var registered any

// Open returns a closed *payq.Queue in memory, which holds what payq.Open would find in dir.
// It changes no file. A directory without a journal gets an error that matches fs.ErrNotExist.
func Open[Queue any](ctx context.Context, dir string) (Queue, error) {
	return registered.(func(context.Context, string) (Queue, error))(ctx, dir)
}
