package admin

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/operator"
	"github.com/payq/payq/internal/spec"
)

// get serves the answer of a read as JSON.
func get[Answer any](read func(*call) (Answer, error)) func(*call) error {
	return func(c *call) error {
		answer, err := read(c)
		if err == nil {
			c.writeJSON(http.StatusOK, answer)
		}
		return err
	}
}

// post serves a method that takes its request and gives its answer as JSON.
func post[Request, Answer any](do func(operator.Operator, context.Context, Request) (Answer, error)) func(*call) error {
	return get(func(c *call) (answer Answer, err error) {
		var request Request
		body, err := io.ReadAll(http.MaxBytesReader(c.w, cmp.Or[io.ReadCloser](c.r.Body, http.NoBody), maxRequestBytes))
		if err == nil && len(body) > 0 {
			err = decode(body, &request)
		}
		if err != nil {
			return answer, err
		}
		return do(c.op, c.ctx, request)
	})
}

// command is like post, for a method whose answer is an empty object.
func command[Request any](do func(operator.Operator, context.Context, Request) error) func(*call) error {
	return post(func(op operator.Operator, ctx context.Context, request Request) (struct{}, error) {
		return struct{}{}, do(op, ctx, request)
	})
}

// decode is strict, because a misspelled filter or a repaired id would select other payments.
func decode[Request any](body []byte, request *Request) error {
	if !utf8.Valid(body) || !json.Valid(body) {
		return spec.Invalid("the request is not one JSON value in UTF-8")
	}
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(request); err != nil {
		return spec.Invalid(fmt.Sprintf("%.200s", err))
	}
	return nil
}

func (c *call) writeJSON(status int, answer any) {
	c.w.Header().Set("Content-Type", "application/json")
	c.w.WriteHeader(status)
	_ = json.NewEncoder(c.w).Encode(answer) // it fails only if the client has gone
}

func (c *call) query(name string) string { return c.r.URL.Query().Get(name) }

func (c *call) stats() (operator.Stats, error) { return c.op.Stats(c.ctx) }

func (c *call) reasons() (operator.Reasons, error) { return c.op.Reasons(c.ctx) }

func (c *call) payment() (operator.Detail, error) {
	return c.op.Show(c.ctx, c.query("id"), c.may(ViewContents))
}

func (c *call) payments() (operator.Page, error) {
	var state payq.State
	size, err := c.pageSize()
	if err = cmp.Or(err, state.UnmarshalText([]byte(c.query("state")))); err != nil {
		return operator.Page{}, err
	}
	return c.op.List(c.ctx, state, filterOf(c.r.URL.Query()), c.query("after"), size)
}

func (c *call) group() (operator.Page, error) {
	size, err := c.pageSize()
	if err != nil {
		return operator.Page{}, err
	}
	return c.op.Group(c.ctx, c.query("name"), c.query("after"), size)
}

func (c *call) pageSize() (int, error) {
	size, err := strconv.Atoi(cmp.Or(c.query("limit"), strconv.Itoa(operator.DefaultPageSize)))
	if err != nil {
		return 0, spec.Invalid("limit is not a number")
	}
	return size, nil
}

func filterOf(values url.Values) operator.Filter {
	return operator.Filter{
		Reason: values.Get("reason"), Pattern: values.Get("pattern"),
		Currency: strings.TrimSpace(values.Get("currency")), Owner: strings.TrimSpace(values.Get("owner")),
	}
}

func (c *call) applyJSON() error { return post(c.apply)(c) }

func (c *call) apply(op operator.Operator, ctx context.Context, plan operator.Plan) (operator.Outcome, error) {
	outcome, err := op.Apply(ctx, plan)
	if !c.may(View) {
		outcome.Skipped.Examples = nil // they name payments
	}
	if err != nil {
		err = applyError{err, outcome}
	}
	return outcome, err
}

func resume(op operator.Operator, ctx context.Context, _ struct{}) error { return op.Resume(ctx) }

// export streams the queue. Once the status is sent, the only way to report a failure is to
// break the connection, so that the client doesn't take a part for the whole.
func (c *call) export() error {
	c.outlastWriteTimeout()
	out := &download{w: c.w}
	err := c.queue.Export(c.ctx, out)
	if err == nil {
		c.op.Logger.InfoContext(c.ctx, "payq admin: export")
		return nil
	}
	c.op.Logger.ErrorContext(c.ctx, "payq admin: export failed", "error", operator.SafeError(err))
	if out.started {
		panic(http.ErrAbortHandler)
	}
	return err
}

// A download sends its headers with its first bytes, so that an earlier failure gets an ordinary answer.
type download struct {
	w       http.ResponseWriter
	started bool
}

func (d *download) Write(p []byte) (int, error) {
	if !d.started {
		d.started = true
		d.w.Header().Set("Content-Type", "application/jsonl")
		d.w.Header().Set("Content-Disposition", time.Now().UTC().Format(`attachment; filename="payq-20060102T150405Z.jsonl"`))
	}
	return d.w.Write(p)
}
