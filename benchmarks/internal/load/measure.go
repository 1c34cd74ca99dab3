package load

import (
	"flag"
	"runtime"
	"runtime/debug"
	"strings"
	"testing"
	"time"
)

// A Sample is the result of one trial. Its keys are units, such as "ns/cycle".
type Sample map[string]float64

// Case runs trial as the sub-benchmark "load=<load>/case=<name>", so that
// benchstat's -row /load -col /case sets the cases of one load side by side.
//
// A trial has a fixed size and times itself, because the cost of a cycle
// depends on how many came before it. With -benchtime 1x it runs once.
func Case(b *testing.B, load, name string, trial func(b *testing.B) Sample) {
	// Given a list, package testing runs the first trial before it sets
	// GOMAXPROCS, and reports it under the wrong count.
	if cpus := flag.Lookup("test.cpu").Value.String(); strings.Contains(cpus, ",") {
		b.Fatalf("-cpu %s: give one count to each run, or use make bench CPUS='1 2 4'", cpus)
	}
	b.Run("load="+load+"/case="+name, func(b *testing.B) {
		totals := Sample{}
		for b.Loop() {
			// Return memory to the system, so that no trial profits from the heap of the one before.
			debug.FreeOSMemory()
			for unit, value := range trial(b) {
				totals[unit] += value
			}
		}
		b.ReportMetric(0, "ns/op") // Hide the default figure, because it includes the set-up.
		for unit, total := range totals {
			b.ReportMetric(total/float64(b.N), unit)
		}
	})
}

// Size returns n, or a hundredth of n under -short. A short run only shows that a benchmark works.
func Size(n int) int {
	if testing.Short() {
		return max(n/100, 1)
	}
	return n
}

// Timed runs work, which performs n operations, and returns the time and the allocations
// for each. The units are "ns/" and "allocs/", followed by per.
func Timed(per string, n int, work func()) Sample {
	var before, after runtime.MemStats
	runtime.GC() // Don't charge the work for collecting the set-up's garbage.
	runtime.ReadMemStats(&before)
	start := time.Now()
	work()
	elapsed := time.Since(start)
	runtime.ReadMemStats(&after)
	return Sample{
		"ns/" + per:     float64(elapsed) / float64(n),
		"allocs/" + per: float64(after.Mallocs-before.Mallocs) / float64(n),
	}
}
