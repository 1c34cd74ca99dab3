// Command tracing carries an OpenTelemetry trace from the submit of a payment to each
// of its deliveries. The trace context travels in the payment's Headers, so it survives
// a restart, and reaches a worker in another process.
//
// Copy submit and traced. Run this program with "go run ./tracing" in examples.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"maps"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/payq/payq"
	"github.com/payq/payq/worker"
)

var propagator propagation.TraceContext

// submit submits p in a span, whose context it adds to the headers. Headers are no part
// of a payment's identity, so a retry from another trace is still a duplicate.
func submit(ctx context.Context, tracer trace.Tracer, q *payq.Queue, p payq.Payment) error {
	ctx, span := tracer.Start(ctx, "send payments", trace.WithSpanKind(trace.SpanKindProducer),
		trace.WithAttributes(attribute.String("messaging.message.id", p.ID)))
	defer span.End()

	headers := propagation.MapCarrier{}
	maps.Copy(headers, p.Headers)
	propagator.Inject(ctx, headers)
	p.Headers = headers

	err := q.Submit(ctx, p)
	if err != nil && (!errors.Is(err, payq.ErrDuplicate) || errors.Is(err, payq.ErrCanceled)) {
		span.SetStatus(codes.Error, err.Error())
	}
	return err
}

// traced runs each delivery in a span, as a child of the span that submitted the payment.
func traced(tracer trace.Tracer, next worker.Handler) worker.Handler {
	return func(ctx context.Context, m payq.Message) error {
		ctx = propagator.Extract(ctx, propagation.MapCarrier(m.Headers))
		ctx, span := tracer.Start(ctx, "process payments", trace.WithSpanKind(trace.SpanKindConsumer),
			trace.WithAttributes(attribute.String("messaging.message.id", m.ID), attribute.Int("payq.deliveries", m.Deliveries)))
		defer span.End()

		err := next(ctx, m)
		// The error's text stays out of the trace, because it could quote a card number.
		if action, _ := worker.ActionOf(err); action == worker.ActionNack || action == worker.ActionReject {
			span.SetStatus(codes.Error, action.String())
		}
		return err
	}
}

func main() {
	// A service would give the provider an exporter, with sdktrace.WithBatcher.
	recorder := tracetest.NewSpanRecorder()
	tracer := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder)).Tracer("payments")
	if err := payOnce(tracer); err != nil {
		log.Fatal(err)
	}
	printChildren(recorder.Ended(), trace.SpanID{}, "")
}

// payOnce takes one payment through a queue. Its first delivery fails.
func payOnce(tracer trace.Tracer) (err error) {
	q, err := payq.New(payq.Config{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, q.Close()) }()

	request, span := tracer.Start(context.Background(), "POST /payments")
	err = submit(request, tracer, q, payq.Payment{ID: "pay_1", Amount: 1999, Currency: "EUR"})
	span.End()
	if err != nil {
		return err
	}

	ctx, stop := context.WithCancel(context.Background()) // it knows nothing of the request
	defer stop()
	return worker.Run(ctx, q, traced(tracer, func(ctx context.Context, m payq.Message) error {
		_, span := tracer.Start(ctx, "call the provider")
		defer span.End()
		if !m.Redelivered {
			return worker.RetryAfter(errors.New("overloaded"), time.Millisecond)
		}
		stop()
		return worker.SetResult(ctx, "ch_1")
	}), worker.Config{Logger: slog.New(slog.DiscardHandler)})
}

// printChildren prints the spans below parent as a tree.
func printChildren(spans []sdktrace.ReadOnlySpan, parent trace.SpanID, indent string) {
	for _, span := range spans {
		if span.Parent().SpanID() != parent {
			continue
		}
		fmt.Print(indent, span.Name())
		if status := span.Status(); status.Code == codes.Error {
			fmt.Printf(" (%s)", status.Description)
		}
		fmt.Println()
		printChildren(spans, span.SpanContext().SpanID(), indent+"  ")
	}
}
