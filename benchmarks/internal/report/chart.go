package main

import (
	"bytes"
	"cmp"
	"fmt"
	"html"
	"math"
	"slices"
	"strings"
)

// The chart's measures, in pixels.
const (
	margin      = 20
	labelWidth  = 165
	longestBar  = 175
	panelWidth  = labelWidth + longestBar + 115 // and room for the figure after a bar
	rowHeight   = 24
	barHeight   = 16
	titleHeight = 38

	payqColor, peerColor = "#0969da", "#9aa4af"
)

type bar struct {
	named
	rate float64
}

// drawChart draws a row of panels for each category. Each panel has a linear scale of its own, from zero.
func drawChart(svg *bytes.Buffer, r run) error {
	var body bytes.Buffer
	y := margin + 14
	fmt.Fprintf(&body, `<text x="%d" y="%d" font-size="17" font-weight="bold">Cycles (submit, receive, ack) a second</text>`+"\n", margin, y)
	for _, f := range categories {
		y += titleHeight
		column := 0
		for _, load := range f.loads {
			if !slices.Contains(f.charted[:], load.name) {
				continue
			}
			var bars []bar
			for _, c := range f.contenders {
				rate, ok := r.rate(f.benchmark, load.name, c.name)
				if !ok {
					return fmt.Errorf("no chart: %s has no result for %s", c.title, load.title)
				}
				bars = append(bars, bar{c, rate})
			}
			drawPanel(&body, margin+column*panelWidth, y, f.title+", "+load.title, bars)
			column++
		}
		y += len(f.contenders) * rowHeight
	}
	y += titleHeight
	fmt.Fprintf(&body, `<text x="%d" y="%d" font-size="11" fill="#57606a">Longer is faster. Each panel has its own scale. %s.</text>`+"\n",
		margin, y, html.EscapeString(r.describe()))

	// The background is painted, so that the text can be read on a dark page.
	fmt.Fprintf(svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" role="img" `+
		`font-family="Helvetica, Arial, sans-serif" font-size="13" fill="#1f2328">
<title>Cycles a second of payq and its peers</title>
<rect width="100%%" height="100%%" rx="6" fill="#fff"/>
%[3]s</svg>
`, 2*(margin+panelWidth), y+margin, &body)
	return nil
}

func drawPanel(svg *bytes.Buffer, x, y int, title string, bars []bar) {
	slices.SortStableFunc(bars, func(a, b bar) int { return cmp.Compare(b.rate, a.rate) })
	fmt.Fprintf(svg, `<text x="%d" y="%d" font-weight="bold">%s</text>`+"\n", x, y, title)
	for _, b := range bars {
		y += rowHeight
		color, length := peerColor, max(1, int(math.Round(longestBar*b.rate/bars[0].rate)))
		if strings.HasPrefix(b.name, "payq") {
			color = payqColor
		}
		fmt.Fprintf(svg, `<text x="%d" y="%d" text-anchor="end">%s</text>`, x+labelWidth-8, y, b.title)
		fmt.Fprintf(svg, `<rect x="%d" y="%d" width="%d" height="%d" fill="%s"/>`, x+labelWidth, y-barHeight+3, length, barHeight, color)
		fmt.Fprintf(svg, `<text x="%d" y="%d">%s</text>`+"\n", x+labelWidth+length+6, y, withCommas(b.rate))
	}
}
