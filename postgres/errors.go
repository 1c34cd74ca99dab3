package postgres

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/puddle/v2"

	"github.com/payq/payq"
)

// SQLSTATE codes and classes, under PostgreSQL's names for them.
const (
	classConnectionException   = "08" // also everything that PgBouncer refuses
	classInsufficientResources = "53" // a full disk, too many connections
	classSystemError           = "58" // an I/O error, or a pooler that has lost its server
	featureNotSupported        = "0A000"
	uniqueViolation            = "23505"
	readOnlySQLTransaction     = "25006"
	noActiveSQLTransaction     = "25P01"
	idleInTransactionTimeout   = "25P03"
	transactionTimeout         = "25P04"
	invalidSQLStatementName    = "26000"
	serializationFailure       = "40001"
	deadlockDetected           = "40P01"
	duplicateCursor            = "42P03"
	tooManyConnections         = "53300"
	lockNotAvailable           = "55P03"
	queryCanceled              = "57014"
	adminShutdown              = "57P01"
	crashShutdown              = "57P02"
	cannotConnectNow           = "57P03"
	idleSessionTimeout         = "57P05"
	internalError              = "XX000" // also what some poolers answer to any failure
)

// The SQLSTATE codes that payq_ack_one raises.
const (
	payqStaleReceipt     = "PQ001"
	payqOtherTransaction = "PQ002"
)

// sqlState returns "" for an error that didn't come from a server.
func sqlState(err error) string {
	var refusal interface{ SQLState() string } // the errors of both pgx and lib/pq
	if errors.As(err, &refusal) {
		return refusal.SQLState()
	}
	return ""
}

// isLockTimeout reports whether a transaction gave up on a lock, and so did nothing.
func isLockTimeout(err error) bool { return sqlState(err) == lockNotAvailable }

// isOutage reports whether err says that no primary can serve a call just now.
func isOutage(err error) bool {
	switch code := sqlState(err); code {
	case readOnlySQLTransaction, idleInTransactionTimeout, transactionTimeout,
		adminShutdown, crashShutdown, cannotConnectNow, idleSessionTimeout, internalError:
		return true
	case "":
		var connecting *pgconn.ConnectError
		var network net.Error
		return errors.As(err, &connecting) || errors.As(err, &network) ||
			errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, pgconn.ErrConnClosed) || errors.Is(err, driver.ErrBadConn)
	default:
		return slices.Contains([]string{classConnectionException, classInsufficientResources, classSystemError}, code[:min(len(code), 2)])
	}
}

// translate gives the error of one of the library's own transactions its meaning.
func translate(ctx context.Context, err error) error {
	switch sqlState(err) {
	case queryCanceled, lockNotAvailable, deadlockDetected, serializationFailure, invalidSQLStatementName:
		// The server's own timeouts, or a clash with a caller's transaction: worth another try.
		if ctx.Err() == nil {
			return unavailable(err)
		}
	}
	return translateInTx(ctx, err)
}

// translateInTx is translate for a statement in a caller's transaction, whose
// timeouts and clashes are the caller's to handle.
func translateInTx(ctx context.Context, err error) error {
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return ctx.Err()
	case errors.Is(err, puddle.ErrClosedPool):
		return fmt.Errorf("%w: %w", payq.ErrClosed, err)
	case errors.Is(err, pgx.ErrTxClosed), errors.Is(err, sql.ErrTxDone):
		return fmt.Errorf("%w: %w", payq.ErrInvalid, err)
	case isOutage(err):
		return unavailable(err)
	}
	return serverError(err)
}

func serverError(err error) error { return fmt.Errorf("payq: postgres: %w", err) }

func unavailable(cause error) error {
	if errors.Is(cause, context.DeadlineExceeded) || errors.Is(cause, context.Canceled) {
		// A connect timeout, say. It must not look like the end of the caller's context.
		return fmt.Errorf("%w: %s", payq.ErrUnavailable, cause.Error())
	}
	return fmt.Errorf("%w: %w", payq.ErrUnavailable, cause)
}

// batchError is the answer to a batch whose items got errs.
func batchError(errs []error) error {
	for _, err := range errs {
		if err != nil {
			return &payq.BatchError{Errs: errs}
		}
	}
	return nil
}
