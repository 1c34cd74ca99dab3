package idset

// A word is one cell of the index: a Hash above a reference, or zero if the
// cell is empty. Since it includes the hash, growing the index never reads an id.
type word uint64

const (
	refBits = 64 - HashBits

	lineWords = 8
	// A split moves one segment's words, which bounds the pause at microseconds.
	// Smaller segments would push the directory out of the nearest caches.
	segmentBits     = 9
	maxSegmentLines = 1 << segmentBits
	maxSegmentWords = maxSegmentLines * lineWords
)

func (w word) hash() Hash { return Hash(w >> refBits) }

// A line is one cache line of words, with its empty cells at the end. The newest word
// is first, where Finish finds it soonest. The methods don't loop over the used cells,
// because the branch predictor can't guess how many there are.
type line [lineWords]word

func (l *line) full() bool { return l[lineWords-1] != 0 }

// holds reports whether a line that isn't full has a word with this hash.
func (l *line) holds(h Hash) bool {
	return Hash(l[0]>>refBits) == h || Hash(l[1]>>refBits) == h || Hash(l[2]>>refBits) == h || Hash(l[3]>>refBits) == h ||
		Hash(l[4]>>refBits) == h || Hash(l[5]>>refBits) == h || Hash(l[6]>>refBits) == h
}

func (l *line) push(w word) {
	l[7], l[6], l[5], l[4], l[3], l[2], l[1], l[0] = l[6], l[5], l[4], l[3], l[2], l[1], l[0], w
}

func (l *line) delete(cell int) {
	copy(l[cell:], l[cell+1:])
	l[lineWords-1] = 0
}

// A segment holds the hashes that share their first depth bits, and is at most
// three quarters full. It uses linear probing by lines: a word is in its home line,
// or else every line from there to its own is full.
type segment struct {
	lines []line // a power of two long: maxSegmentLines, but fewer in a small set and more under equal hashes
	count int32
	depth uint8
}

// home is the line where the search for h starts. The multiplication mixes in
// the bits that the directory hasn't used, however deep it is.
func home(h Hash, lines int) int {
	const goldenRatio = 0x9E3779B1
	return int(uint32(h)*goldenRatio>>(32-segmentBits)) & (lines - 1)
}

// capacity is the number of words at which the segment must grow or split.
func (g *segment) capacity() int { return len(g.lines) * lineWords / 4 * 3 }

func (g *segment) home(h Hash) int { return home(h, len(g.lines)) }

func (g *segment) next(i int) int { return (i + 1) & (len(g.lines) - 1) }

func (g *segment) put(w word) {
	i := g.home(w.hash())
	for g.lines[i].full() {
		i = g.next(i)
	}
	g.lines[i].push(w)
	g.count++
}

func (g *segment) putAll(from *segment) {
	for i := range from.lines {
		for _, w := range &from.lines[i] {
			if w != 0 {
				g.put(w)
			}
		}
	}
}

// locate returns the line and cell that hold w, which must be present.
func (g *segment) locate(w word) (i, cell int) {
	for i = g.home(w.hash()); ; i = g.next(i) {
		for cell, held := range &g.lines[i] {
			if held == w {
				return i, cell
			}
		}
	}
}

// remove deletes w. It fills the gap with a later word whose probe had passed this
// line, and so on, so the index needs no tombstones.
func (g *segment) remove(w word) {
	mask := len(g.lines) - 1
	gap, cell := g.locate(w)
	passed := g.lines[gap].full()
	g.lines[gap].delete(cell)
	for i := g.next(gap); passed; i = g.next(i) {
		l := &g.lines[i]
		passed = l.full()
		for cell, later := range l {
			if later != 0 && (i-g.home(later.hash()))&mask >= (i-gap)&mask {
				l.delete(cell)
				g.lines[gap].push(later)
				gap = i
				break
			}
		}
	}
	g.count--
}

// shareWith moves to upper the words whose hash has a one in the last of g.depth bits.
func (g *segment) shareWith(upper *segment) {
	halves, shift := [2]*segment{g, upper}, (64-g.depth)&63
	// The walk starts after a line that isn't full, so no probe wraps round its start.
	// A word that stays is then put back at or before its old line, and isn't met twice.
	i := 0
	for g.lines[i].full() {
		i++
	}
	g.count = 0
	for range g.lines {
		i = g.next(i)
		words := g.lines[i]
		g.lines[i] = line{}
		for cell := 0; cell < lineWords && words[cell] != 0; cell++ {
			halves[words[cell]>>shift&1].put(words[cell])
		}
	}
}
