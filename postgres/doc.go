// Package postgres shares one payq queue among machines, through PostgreSQL 13
// or later.
//
// Call [Migrate] once for each release, and [New] in every process. A [Queue] has
// the methods, types and errors of [payq.Queue], so packages worker, lock and
// metrics run on it unchanged. A [Tx], [Queue.Transactional] and
// [Queue.TransactionalSQL] submit or ack a payment inside your own pgx or
// database/sql transaction, so that a ledger write happens exactly once.
//
// Any call can get [payq.ErrUnavailable]. After that, or after a context that ends
// in mid-call, the call's outcome is unknown and a retry is safe: a lease whose
// answer was lost is undone or expires, a repeated submit gets [payq.ErrDuplicate],
// and a repeated ack may get [payq.ErrStaleReceipt] because the first one worked.
//
// Concurrent submits, receives and calls that take a receipt share transactions. If
// its context ends once its transaction is under way, such a call waits up to a second
// more to return the true outcome. A call that takes a receipt returns at once if its
// deadline has passed, to leave time for another try.
package postgres
