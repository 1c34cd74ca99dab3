package postgres

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

const (
	// maxTries bounds the tries of a call after an error that is known to have changed nothing.
	maxTries        = 3
	rollbackTimeout = time.Second
)

// An executor makes a call, and returns its error translated.
type executor func(ctx context.Context, c call) error

// database reaches the functions of one schema.
type database struct {
	pool   *sharedPool
	schema string // quoted
	sessionTraits
}

// sessionTraits are what the pool's connections can do, as New found on one of them.
type sessionTraits struct {
	// direct says that each connection has a session to itself, with no pooler in between.
	direct bool
	// prepare says that statements can be named, which spares the server parsing them.
	prepare bool
	// roomToListen says that the connection limits of the role and the database exceed the pool's size.
	roomToListen bool
	// The server's settings in milliseconds, where 0 is no limit. lockTimeout is the
	// shorter of lock_timeout and statement_timeout.
	lockTimeout, idleInTransactionTimeout int64
}

func probeSession(ctx context.Context, tx pgx.Tx, poolSize int32) (t sessionTraits, err error) {
	const query = `SELECT pg_backend_pid(),
		(SELECT rolconnlimit NOT BETWEEN 0 AND $1 FROM pg_roles WHERE rolname = session_user)
			AND (SELECT datconnlimit NOT BETWEEN 0 AND $1 FROM pg_database WHERE datname = current_database()),
		coalesce(min(setting::bigint) FILTER (WHERE name IN ('lock_timeout', 'statement_timeout')), 0),
		coalesce(min(setting::bigint) FILTER (WHERE name = 'idle_in_transaction_session_timeout'), 0)
		FROM pg_settings WHERE name LIKE '%timeout' AND setting <> '0'`
	var pid uint32
	err = tx.QueryRow(ctx, query, pgx.QueryExecModeExec, poolSize).Scan(&pid, &t.roomToListen, &t.lockTimeout, &t.idleInTransactionTimeout)
	t.direct = pid == tx.Conn().PgConn().PID() // a pooler makes up the id that it greets a client with
	t.prepare = t.direct && tx.Conn().Config().DefaultQueryExecMode == pgx.QueryExecModeCacheStatement
	return t, err
}

// run is the executor that gives each call a connection and a transaction.
func (db *database) run(ctx context.Context, c call) error { return db.admit(ctx, c, waitUnlimited) }

// runBatch is run for a call that takes the locks of many payments.
func (db *database) runBatch(ctx context.Context, c call) error {
	for {
		if err := db.admit(ctx, c, waitInBatch); !isLockTimeout(err) {
			return err
		}
		time.Sleep(firstLockPause) // so that the calls which waited for it go first
	}
}

// runUrgently is run for a call that has to beat a lease's deadline, even if the pool is full.
func (db *database) runUrgently(ctx context.Context, c call) error {
	err := withConn(ctx, db.pool.acquireUrgently, func(conn *pgx.Conn) error { return db.runOn(ctx, conn, c, waitShared) })
	db.pool.noteUrgentCall(err)
	if isLockTimeout(err) {
		return db.run(ctx, c)
	}
	return err
}

func (db *database) admit(ctx context.Context, c call, wait lockWait) error {
	return db.pool.gate.admitCall(ctx, wait, func(wait lockWait) error {
		return withConn(ctx, db.pool.acquire, func(conn *pgx.Conn) error { return db.runOn(ctx, conn, c, wait) })
	})
}

// sharing returns the executor of a combiner's round. After a lock timeout, each of
// the round's callers makes its call again by itself.
func (db *database) sharing(conn *pgx.Conn) executor {
	return func(ctx context.Context, c call) error { return db.runOn(ctx, conn, c, waitShared) }
}

// within returns the executor that makes calls in a caller's transaction. It names no
// statement, because one that the session had lost would abort that transaction.
func (db *database) within(tx pgx.Tx) executor {
	return func(ctx context.Context, c call) error {
		rows, err := tx.Query(ctx, db.statement(c), append([]any{pgx.QueryExecModeExec}, c.args...)...)
		if err == nil {
			err = c.read(rows)
		}
		if sqlState(err) == readOnlySQLTransaction && !isReadOnlyServer(tx.Conn()) {
			return serverError(err) // the caller made it read-only, and no retry mends that
		}
		return translateInTx(ctx, err)
	}
}

// isReadOnlyServer relies on settings that servers report from version 14 on.
func isReadOnlyServer(conn *pgx.Conn) bool {
	return conn.PgConn().ParameterStatus("in_hot_standby") == "on" || conn.PgConn().ParameterStatus("default_transaction_read_only") == "on"
}

// withConn lends fn a connection. The error of fn must be translated already.
func withConn(ctx context.Context, acquire acquirer, fn func(*pgx.Conn) error) error {
	conn, err := acquire(ctx)
	if err != nil {
		return err
	}
	err = fn(conn.Conn())
	release(ctx, conn, err)
	return err
}

// runOn makes c in a transaction of its own.
func (db *database) runOn(ctx context.Context, conn *pgx.Conn, c call, wait lockWait) error {
	var setUp []string
	// The function runs inside the COMMIT, where the server applies no statement_timeout.
	// So that setting is applied to the waits for locks, which have no other bound.
	if limit := cmp.Or(time.Duration(wait).Milliseconds(), db.lockTimeout); limit > 0 {
		setUp = append(setUp, setLocal("lock_timeout", limit))
	}
	for try := 1; ; try++ {
		err := db.roundTrip(ctx, conn, c, setUp...)
		if err != nil {
			rollBack(ctx, conn)
		}
		again := try < maxTries
		switch sqlState(err) {
		case deadlockDetected: // with a caller's transaction; the library's own calls can't cause one
		case invalidSQLStatementName: // after DISCARD ALL, for example
			again = again && conn.DeallocateAll(ctx) == nil
		case duplicateCursor: // left behind by a call that was canceled while it fetched its rows
			setUp = append(setUp, "CLOSE ALL")
		default:
			again = false
		}
		if !again {
			return translate(ctx, commitOutcome(ctx, err))
		}
	}
}

// commitOutcome doesn't trust a success that arrives after ctx has ended. A pool can be
// set to cancel a query at that moment. A server that is waiting for its synchronous
// standby then stops waiting and reports success, for a commit that a failover would lose.
func commitOutcome(ctx context.Context, err error) error { return cmp.Or(err, ctx.Err()) }

// rollBack ends conn's transaction, if it is in one.
func rollBack(ctx context.Context, conn *pgx.Conn) {
	if conn.IsClosed() || conn.PgConn().TxStatus() == txIdle {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, rollbackTimeout)
	defer cancel()
	_ = conn.PgConn().Exec(ctx, "ROLLBACK").Close() // the pool discards a connection that is still in a transaction
}
