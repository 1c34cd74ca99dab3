package harness

import (
	"maps"
	"slices"
	"time"

	"github.com/payq/payq/internal/history"
)

// reportFormat rises if a field of the JSON report changes its meaning.
const reportFormat = 1

// One bug can break a promise for every payment, and the first few show it.
const violationsShown = 5

// A run is inconclusive if it never met a fault that its rates should have produced
// at least this often. That happens by chance in one run of e^30.
const minExpectedFaults = 30

// Verdict is a run's result in one word.
type Verdict string

// The verdicts.
const (
	Passed       Verdict = "pass"
	Violated     Verdict = "violation"    // the history breaks a promise
	Failed       Verdict = "error"        // the queue stalled, crashed or gave an error that it never should
	Interrupted  Verdict = "interrupted"  // no violation was found, but nothing was audited
	Inconclusive Verdict = "inconclusive" // a fault that was asked for never happened
)

// Report is the result of a run. Scripts read it as JSON.
type Report struct {
	Format       int            `json:"format"`
	Verdict      Verdict        `json:"verdict"`
	Storage      Storage        `json:"storage"`
	Seed         uint64         `json:"seed"`
	Ops          int            `json:"ops"`
	Seconds      float64        `json:"seconds"`
	OpsPerSecond float64        `json:"ops_per_second"`
	Counts       history.Counts `json:"counts"`
	Injected     map[string]int `json:"injected,omitempty"`
	Latencies    []Latency      `json:"latencies,omitempty"`
	Missing      []string       `json:"missing,omitempty"`
	Error        string         `json:"error,omitempty"`

	ViolationCount int         `json:"violation_count"`
	Violations     []Violation `json:"violations,omitempty"` // the first few

	History *history.History `json:"-"`
}

// Latency describes the answered calls of one verb. A batch is one call.
type Latency struct {
	Verb  string        `json:"verb"`
	Calls int           `json:"calls"`
	P50   time.Duration `json:"p50_ns"`
	P99   time.Duration `json:"p99_ns"`
	P999  time.Duration `json:"p999_ns"`
}

// Violation is a broken promise, with every call on the payments that show it.
type Violation struct {
	Property history.Property `json:"property"`
	Detail   string           `json:"detail"`
	IDs      []string         `json:"ids,omitempty"`
	History  []string         `json:"history,omitempty"`
}

func (r *run) report(h *history.History, elapsed time.Duration, failure error) *Report {
	result, ops := history.Check(h), int(r.ops.Load())
	report := &Report{
		Format: reportFormat, Storage: r.target.Storage, Seed: r.Seed,
		Ops: ops, Seconds: elapsed.Seconds(), OpsPerSecond: float64(ops) / max(elapsed, 1).Seconds(),
		Counts: result.Counts, Injected: r.injected, Latencies: latencies(h.Events),
		Error: errorText(failure), ViolationCount: len(result.Violations), History: h,
	}
	for _, v := range result.Violations[:min(len(result.Violations), violationsShown)] {
		shown := Violation{Property: v.Property, Detail: v.Detail, IDs: v.IDs}
		for _, e := range h.Of(v.IDs...) {
			shown.History = append(shown.History, e.String())
		}
		report.Violations = append(report.Violations, shown)
	}
	switch missing := r.missingFaults(result.Counts); {
	case len(result.Violations) > 0:
		report.Verdict = Violated
	case failure != nil:
		report.Verdict = Failed
	case !h.Audited:
		report.Verdict = Interrupted
	case len(missing) > 0:
		report.Verdict, report.Missing = Inconclusive, missing
	default:
		report.Verdict = Passed
	}
	return report
}

// missingFaults names the faults that should have happened, and never did.
func (c *Config) missingFaults(n history.Counts) []string {
	healthy := 1 - c.PoisonRate // poison payments meet no other fault
	var missing []string
	for _, fault := range []struct {
		name  string
		count int
		rate  float64
	}{
		{"duplicates", n.Duplicates, c.DuplicateRate},
		{"conflicts", n.Conflicts, c.ConflictRate},
		{"expiries", n.Expiries, healthy * (c.CrashRate + c.LateAckRate/2)},
		{"stale acks", n.StaleAcks, healthy * c.LateAckRate},
		{"heartbeats", n.Heartbeats, healthy * c.HeartbeatRate},
		{"nacks", n.Nacks, healthy * c.NackRate},
		{"dead letters", n.DeadLetters, c.PoisonRate},
	} {
		// Payments that are canceled or left blocked may never have been delivered.
		if fault.count == 0 && fault.rate*float64(min(n.Accepted, n.Deliveries)) >= minExpectedFaults {
			missing = append(missing, fault.name)
		}
	}
	return missing
}

func latencies(events []history.Event) []Latency {
	byVerb := map[history.Verb][]time.Duration{}
	for i := range events {
		e := &events[i]
		if e.Item == 0 && e.Verb != history.Restart && e.Outcome != history.Unknown && e.Outcome != history.Abandoned {
			byVerb[e.Verb] = append(byVerb[e.Verb], e.End-e.Start)
		}
	}
	var table []Latency
	for _, verb := range slices.Sorted(maps.Keys(byVerb)) {
		took := byVerb[verb]
		slices.Sort(took)
		rank := func(perMille int64) time.Duration { return took[(int64(len(took))*perMille+999)/1000-1] }
		table = append(table, Latency{verb.String(), len(took), rank(500), rank(990), rank(999)})
	}
	return table
}
