package main

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// A goal says which way round a ratio is taken, and which limit it must meet.
type goal struct {
	speed  bool    // If set, the ratio is their cost over ours and the limit is a minimum. Otherwise the reverse.
	limit  float64 // Zero means that the row has no target.
	strict bool    // If set, a ratio equal to the limit is a miss.
}

func speed(atLeast float64) goal { return goal{speed: true, limit: atLeast} }
func cost(atMost float64) goal   { return goal{limit: atMost} }

var (
	faster = goal{speed: true, limit: 1, strict: true}
	lower  = goal{limit: 1, strict: true}
)

// judge returns the goal in words, and whether the value meets it.
func (g goal) judge(value float64) (wording, verdict string) {
	if g.limit == 0 {
		return "", ""
	}
	sign, met := "≤", value <= g.limit
	switch {
	case g.speed && g.strict:
		sign, met = ">", value > g.limit
	case g.speed:
		sign, met = "≥", value >= g.limit
	case g.strict:
		sign, met = "<", value < g.limit
	}
	wording = sign + " " + strconv.FormatFloat(g.limit, 'f', -1, 64)
	if !met {
		return wording, "**no**"
	}
	return wording, "yes"
}

// A target is one row of the table. It compares our figure with the best of the others.
// If there are no others, the goal applies to the figure itself.
type target struct {
	label  string
	goal   goal
	ours   figure
	others []figure
}

// row returns the target's cells. It reports false if a figure is missing or lacks some rounds.
func (t target) row(r run) (cells []string, ok bool) {
	ours := r.rounds[t.ours]
	if len(ours) == 0 || slices.ContainsFunc(t.others, func(f figure) bool { return len(r.rounds[f]) != len(ours) }) {
		return nil, false
	}
	cells = []string{t.label, withUnit(median(ours), t.ours.unit)}
	if len(t.others) == 0 {
		wording, verdict := t.goal.judge(median(ours))
		return append(cells, "", "", wording, verdict), true
	}

	best := slices.MinFunc(t.others, func(a, b figure) int { return cmp.Compare(median(r.rounds[a]), median(r.rounds[b])) })
	against := withUnit(median(r.rounds[best]), best.unit)
	if len(t.others) > 1 {
		against += " (" + best.contender + ")"
	}
	// Each ratio is from one round, so that drift between rounds cancels.
	ratios, kind := make([]float64, len(ours)), "cost"
	for i, other := range r.rounds[best] {
		ratios[i] = ours[i] / other
		if t.goal.speed {
			ratios[i], kind = other/ours[i], "speed"
		}
	}
	ratio := fmt.Sprintf("**%s×** %s (%s–%s)", threeDigits(median(ratios)), kind, threeDigits(slices.Min(ratios)), threeDigits(slices.Max(ratios)))
	wording, verdict := t.goal.judge(median(ratios))
	return append(cells, against, ratio, wording, verdict), true
}

// writeTargets writes the table of targets, and returns the labels of those without results.
func writeTargets(w *strings.Builder, r run, targets []target) (missing []string) {
	writeHeader(w, "Measure", "payq", "Against", "Ratio (range)", "Target", "Met")
	for _, t := range targets {
		if cells, ok := t.row(r); ok {
			writeRow(w, cells...)
		} else {
			missing = append(missing, t.label)
		}
	}
	return missing
}

// writeRates writes a table of cycles a second for each category of peers.
func writeRates(w *strings.Builder, r run) {
	for _, f := range categories {
		header := []string{f.title + ", cycles a second"}
		for _, load := range f.loads {
			header = append(header, load.title)
		}
		writeHeader(w, header...)
		for _, c := range f.contenders {
			cells := []string{c.title}
			for _, load := range f.loads {
				cell := ""
				if rate, ok := r.rate(f.benchmark, load.name, c.name); ok {
					cell = withCommas(rate)
				}
				cells = append(cells, cell)
			}
			writeRow(w, cells...)
		}
		w.WriteString("\n")
	}
}

// rate returns the median number of cycles a second, if the run has it.
func (r run) rate(benchmark, load, contender string) (float64, bool) {
	costs := r.rounds[cycle(benchmark, load, contender)]
	if len(costs) == 0 {
		return 0, false
	}
	return 1 / median(costs), true
}

func writeRow(w *strings.Builder, cells ...string) {
	w.WriteString("| " + strings.Join(cells, " | ") + " |\n")
}

func writeHeader(w *strings.Builder, titles ...string) {
	writeRow(w, titles...)
	w.WriteString("|---|" + strings.Repeat("--:|", len(titles)-1) + "\n")
}

// threeDigits rounds to three significant digits, and never uses an exponent.
func threeDigits(v float64) string {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(v, 'e', 2, 64), 64)
	return strconv.FormatFloat(rounded, 'f', -1, 64)
}

// withCommas rounds to a whole number of three significant digits, and separates thousands.
func withCommas(v float64) string {
	s := threeDigits(math.Round(v))
	for i := len(s) - 3; i > 0; i -= 3 {
		s = s[:i] + "," + s[i:]
	}
	return s
}

func withUnit(v float64, unit string) string {
	switch {
	case strings.HasPrefix(unit, "B/"):
		return threeDigits(v) + " B"
	case strings.HasSuffix(unit, "-B"):
		return threeDigits(v/(1<<20)) + " MiB"
	case strings.HasSuffix(unit, "-ms"):
		return threeDigits(v) + " ms"
	case !strings.Contains(unit, "sec"):
		return threeDigits(v)
	case v < 1e-6:
		return threeDigits(v*1e9) + " ns"
	case v < 1e-3:
		return threeDigits(v*1e6) + " µs"
	}
	return threeDigits(v*1e3) + " ms"
}
