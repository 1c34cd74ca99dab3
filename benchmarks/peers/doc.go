// Package peers compares payq with the queues that one might use instead. Each has an
// adapter here, set up as its own documentation advises. This is a separate module
// because its dependencies are heavy. docs/comparison.md describes the method.
package peers
