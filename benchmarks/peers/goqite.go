package peers

import (
	"context"
	"database/sql"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	_ "github.com/mattn/go-sqlite3" // the driver of goqite's own examples
	"github.com/stretchr/testify/require"
	"maragu.dev/goqite"

	"github.com/payq/payq/benchmarks/internal/load"
)

const goqitePoll = time.Millisecond

// goqiteQueue is goqite on an SQLite file. goqite makes its own message ids,
// so the payment's id is stored at the start of the body.
type goqiteQueue struct {
	*goqite.Queue
	db *sql.DB
}

// openGoqite follows goqite's README, with WAL and one connection. It adds a
// sync for every commit, and the driver's cache of prepared statements.
func openGoqite(tb testing.TB, dir string, lease time.Duration) goqiteQueue {
	db, err := sql.Open("sqlite3", filepath.Join(dir, "queue.db")+"?_journal=WAL&_timeout=5000&_fk=true&_sync=FULL&_stmt_cache_size=16")
	require.NoError(tb, err)
	db.SetMaxOpenConns(1)
	db.SetMaxIdleConns(1)
	var tables int
	require.NoError(tb, db.QueryRow("SELECT count(*) FROM sqlite_schema").Scan(&tables))
	if tables == 0 {
		_, err = db.Exec(goqiteSchema(tb))
		require.NoError(tb, err)
	}
	return goqiteQueue{goqite.New(goqite.NewOpts{DB: db, Name: "payments", Timeout: lease}), db}
}

// goqiteSchema reads the file that goqite ships but doesn't export.
func goqiteSchema(tb testing.TB) string {
	dir, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "maragu.dev/goqite").Output()
	require.NoError(tb, err, "finding goqite's source, from the peers directory")
	schema, err := os.ReadFile(filepath.Join(strings.TrimSpace(string(dir)), "schema_sqlite.sql"))
	require.NoError(tb, err)
	return string(schema)
}

// inTx runs calls in one transaction, so that a batch needs only one fsync. With a
// single call it does the same as goqite's Send, Receive and Delete.
func (q goqiteQueue) inTx(calls func(context.Context, *sql.Tx) error) error {
	tx, err := q.db.Begin()
	if err != nil {
		return err
	}
	if err := calls(context.Background(), tx); err != nil {
		return errors.Join(err, tx.Rollback())
	}
	return tx.Commit()
}

func (q goqiteQueue) send(ids load.IDs) error {
	return q.inTx(func(ctx context.Context, tx *sql.Tx) error {
		for i := range ids.Len() {
			if err := q.SendTx(ctx, tx, goqite.Message{Body: []byte(ids.At(i) + load.Body)}); err != nil {
				return err
			}
		}
		return nil
	})
}

func (q goqiteQueue) take(n int) (sum load.Checksum, err error) {
	ms, err := q.receive(n)
	if err != nil {
		return 0, err
	}
	for _, m := range ms {
		sum += load.ChecksumOf(string(m.Body[:load.IDBytes]))
	}
	return sum, q.inTx(func(ctx context.Context, tx *sql.Tx) error {
		for _, m := range ms {
			if err := q.DeleteTx(ctx, tx, m.ID); err != nil {
				return err
			}
		}
		return nil
	})
}

func (q goqiteQueue) receive(n int) (ms []*goqite.Message, err error) {
	for {
		err = q.inTx(func(ctx context.Context, tx *sql.Tx) error {
			for len(ms) < n {
				m, err := q.ReceiveTx(ctx, tx)
				if m == nil {
					return err
				}
				ms = append(ms, m)
			}
			return nil
		})
		if err != nil || len(ms) == n {
			return ms, err
		}
		time.Sleep(goqitePoll)
	}
}

func (q goqiteQueue) Close() error { return q.db.Close() }
