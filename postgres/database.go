package postgres

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"
)

// A call is one call of a function in the schema.
type call struct {
	function string
	args     []any
	// scan reads one row. What it reads counts only once the call has returned nil,
	// since the commit comes after the rows.
	scan func(row pgx.Rows) error
}

// into is a scan for a call that returns one row at most.
func into(columns ...any) func(pgx.Rows) error {
	return func(row pgx.Rows) error { return row.Scan(columns...) }
}

// An executor makes a call, and returns its error translated.
type executor func(ctx context.Context, c call) error

// database reaches the functions of one schema.
type database struct {
	pool   *pgxpool.Pool
	gate   *gate
	schema string // quoted
	// direct says that each connection has a session to itself, with no pooler in between.
	direct bool
	// prepare says that statements can be named, which spares the server a parse and a plan.
	prepare bool
}

// probe finds out what the pool's connections can do, from one of them.
func (db *database) probe(ctx context.Context, tx pgx.Tx) error {
	var pid uint32
	err := tx.QueryRow(ctx, "SELECT pg_backend_pid()", pgx.QueryExecModeExec).Scan(&pid)
	db.direct = pid == tx.Conn().PgConn().PID() // a pooler makes up the id that it greets a client with
	db.prepare = db.direct && db.pool.Config().ConnConfig.DefaultQueryExecMode == pgx.QueryExecModeCacheStatement
	return err
}

const (
	// The library's calls can't deadlock with each other, but one can be the victim
	// of a deadlock with a caller's transaction.
	deadlockTries   = 3
	rollbackTimeout = time.Second
)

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

func (db *database) admit(ctx context.Context, c call, wait lockWait) error {
	return db.gate.admitCall(ctx, wait, func(wait lockWait) error {
		return db.withConn(ctx, func(conn *pgx.Conn) error { return db.runOn(ctx, conn, c, wait) })
	})
}

// sharing returns the executor of a combiner's round. After isLockTimeout its callers go on alone.
func (db *database) sharing(conn *pgx.Conn) executor {
	return func(ctx context.Context, c call) error { return db.runOn(ctx, conn, c, waitShared) }
}

// withConn lends fn a connection. The error of fn must be translated already.
func (db *database) withConn(ctx context.Context, fn func(*pgx.Conn) error) error {
	conn, err := db.pool.Acquire(ctx)
	if err != nil {
		return translate(ctx, err)
	}
	err = fn(conn.Conn())
	release(ctx, conn, err)
	return err
}

// release closes a connection to a standby, so that the next one can find the primary.
func release(ctx context.Context, conn *pgxpool.Conn, err error) {
	if sqlState(err) == readOnlySQLTransaction {
		_ = conn.Conn().Close(ctx) // closed whatever this returns
	}
	conn.Release()
}

// runOn makes c in a transaction of its own.
func (db *database) runOn(ctx context.Context, conn *pgx.Conn, c call, wait lockWait) error {
	for try := 1; ; try++ {
		err := db.roundTrip(ctx, conn, c, wait)
		if err != nil && !conn.IsClosed() && conn.PgConn().TxStatus() != 'I' {
			rollBack(ctx, conn)
		}
		if sqlState(err) != deadlockDetected || try == deadlockTries {
			return translate(ctx, commitOutcome(ctx, err))
		}
	}
}

// commitOutcome returns the outcome of a commit. A pool can be set to cancel a query whose
// context ends. A server that is waiting for its synchronous standby then stops waiting
// and reports success, for a commit that a failover would lose.
func commitOutcome(ctx context.Context, err error) error { return cmp.Or(err, ctx.Err()) }

func rollBack(ctx context.Context, conn *pgx.Conn) {
	ctx, cancel := context.WithTimeout(ctx, rollbackTimeout)
	defer cancel()
	_ = conn.PgConn().Exec(ctx, "ROLLBACK").Close() // the pool discards a connection that is still in a transaction
}

// roundTrip sends the whole transaction at once, so that no lock waits for this process.
// A pgx.Batch would name its statements if the pool does, behind a pooler too.
func (db *database) roundTrip(ctx context.Context, conn *pgx.Conn, c call, wait lockWait) error {
	statement, err := db.describe(ctx, conn, c)
	if err != nil {
		return err
	}
	var params pgx.ExtendedQueryBuilder
	if err := params.Build(conn.TypeMap(), statement, c.args); err != nil {
		return err
	}

	var batch pgconn.Batch
	batch.ExecParams("BEGIN ISOLATION LEVEL READ COMMITTED", nil, nil, nil, nil)
	if wait != waitUnlimited {
		batch.ExecParams(string(wait), nil, nil, nil, nil)
	}
	if statement.Name != "" {
		batch.ExecStatement(statement, params.ParamValues, params.ParamFormats, params.ResultFormats)
	} else {
		batch.ExecParams(statement.SQL, params.ParamValues, statement.ParamOIDs, params.ParamFormats, []int16{pgx.BinaryFormatCode})
	}
	batch.ExecParams("COMMIT", nil, nil, nil, nil)

	results := conn.PgConn().ExecBatch(ctx, &batch)
	var scanErr error
	for scanErr == nil && results.NextResult() {
		scanErr = c.read(pgx.RowsFromResultReader(conn.TypeMap(), results.ResultReader()))
	}
	// If the server gave a reason for hanging up, the reader of the rows has it.
	if err := results.Close(); scanErr == nil {
		return err
	}
	return scanErr
}

// describe returns c's statement, under a name if it can. pgx prepares each once for each connection.
func (db *database) describe(ctx context.Context, conn *pgx.Conn, c call) (*pgconn.StatementDescription, error) {
	statement := &pgconn.StatementDescription{SQL: db.statement(c)}
	if db.prepare {
		// This runs at the default isolation level, and a standby refuses SERIALIZABLE.
		if named, err := conn.Prepare(ctx, statement.SQL, statement.SQL); sqlState(err) != featureNotSupported {
			return named, err
		}
	}
	for _, arg := range c.args {
		statement.ParamOIDs = append(statement.ParamOIDs, oidOf(arg))
	}
	return statement, nil
}

// within returns the executor that makes calls in a caller's transaction.
func (db *database) within(tx pgx.Tx) executor {
	return func(ctx context.Context, c call) error {
		args := c.args
		if !db.prepare {
			args = append([]any{pgx.QueryExecModeExec}, args...)
		}
		rows, err := tx.Query(ctx, db.statement(c), args...)
		if err == nil {
			err = c.read(rows)
		}
		return translateInTx(ctx, err)
	}
}

func (c call) read(rows pgx.Rows) error {
	defer rows.Close()
	for rows.Next() {
		if err := c.scan(rows); err != nil {
			return err
		}
	}
	return rows.Err()
}

func (db *database) statement(c call) string {
	var sql strings.Builder
	sql.WriteString("SELECT * FROM " + db.schema + "." + c.function + "($1")
	for n := 2; n <= len(c.args); n++ {
		sql.WriteString(",$" + strconv.Itoa(n))
	}
	sql.WriteByte(')')
	return sql.String()
}

// oidOf saves the round trip in which the server would describe the parameters.
func oidOf(arg any) uint32 {
	switch arg.(type) {
	case bool:
		return pgtype.BoolOID
	case int, int64:
		return pgtype.Int8OID
	case string:
		return pgtype.TextOID
	case []byte:
		return pgtype.ByteaOID
	case pgtype.Timestamptz:
		return pgtype.TimestamptzOID
	case []int16:
		return pgtype.Int2ArrayOID
	case []int64:
		return pgtype.Int8ArrayOID
	case []string:
		return pgtype.TextArrayOID
	case [][]byte:
		return pgtype.ByteaArrayOID
	case []time.Time:
		return pgtype.TimestamptzArrayOID
	}
	panic(fmt.Sprintf("payq: no PostgreSQL type is listed for %T", arg))
}

// micros rounds up, so that no lease, delay or retention is cut short.
func micros(d time.Duration) int64 { return int64((d + time.Microsecond - 1) / time.Microsecond) }
