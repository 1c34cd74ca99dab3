package idset

import (
	"sync/atomic"
	"unsafe"

	"github.com/payq/payq/internal/cpu"
)

// index is an extendible hash table: it grows and shrinks a segment at a time.
// Its directory is published atomically, so that a prefetch needs no lock.
type index struct {
	directory atomic.Pointer[directory]
	reserve   *Reserve
}

// A directory leads from the first depth bits of a hash to its segment. Once it is
// published, only the contents of its routes change.
type directory struct {
	routes []route
	depth  uint8
	lines  int      // in each segment
	only   [1]route // holds the routes of a small set, which saves it a cache miss
}

type route struct {
	segment atomic.Pointer[segment]
	address atomic.Uintptr // of the segment's lines, so that a prefetch waits for one load less
}

func (d *directory) position(h Hash) int { return int(h >> ((HashBits - d.depth) & 31)) }

func (r *route) set(g *segment) {
	r.segment.Store(g)
	r.address.Store(uintptr(unsafe.Pointer(&g.lines[0])))
}

func (x *index) segmentOf(h Hash) *segment {
	d := x.directory.Load()
	return d.routes[d.position(h)].segment.Load()
}

func (x *index) prefetch(h Hash, also uintptr) {
	d := x.directory.Load()
	r := &d.routes[d.position(h)]
	homeLine := r.address.Load() + uintptr(home(h, d.lines))*unsafe.Sizeof(line{})
	cpu.Prefetch(homeLine, cpu.Address(r.segment.Load()), also)
}

// reset makes g the only segment.
func (x *index) reset(g *segment) {
	d := &directory{lines: len(g.lines)}
	d.routes = d.only[:]
	d.routes[0].set(g)
	x.directory.Store(d)
}

func (x *index) insert(w word) {
	g := x.segmentOf(w.hash())
	g.put(w)
	if int(g.count) < g.capacity() {
		return
	}
	if len(g.lines) < maxSegmentLines {
		x.resize(w.hash(), 2*len(g.lines))
	} else {
		x.split(w.hash())
	}
}

func (x *index) replace(old, w word) {
	g := x.segmentOf(old.hash())
	i, cell := g.locate(old)
	g.lines[i][cell] = w
}

// remove shrinks a segment that is less than an eighth full. That is far enough from
// the point at which it grows that a steady load causes neither.
func (x *index) remove(w word) {
	g := x.segmentOf(w.hash())
	g.remove(w)
	for g.depth > 0 && g.count < maxSegmentWords/8 && x.merge(w.hash()) {
		g = x.segmentOf(w.hash())
	}
	if g.depth == 0 && len(g.lines) > 1 && int(g.count) < len(g.lines) {
		x.resize(w.hash(), len(g.lines)/2)
	}
}

// resize replaces h's segment with one of another length.
func (x *index) resize(h Hash, lines int) {
	old := x.segmentOf(h)
	g := &segment{lines: make([]line, lines), depth: old.depth}
	g.putAll(old)
	if g.depth == 0 {
		x.reset(g)
	} else {
		x.assign(h, g)
	}
}

// split moves the upper half of the hashes in h's segment to a new one.
func (x *index) split(h Hash) {
	low := x.segmentOf(h)
	if d := x.directory.Load(); low.depth == d.depth {
		doubled := &directory{routes: make([]route, 2*len(d.routes)), depth: d.depth + 1, lines: d.lines}
		for i := range doubled.routes {
			doubled.routes[i].set(d.routes[i/2].segment.Load())
		}
		x.directory.Store(doubled)
	}
	low.depth++
	upper := &segment{lines: x.reserve.segment(), depth: low.depth}
	if len(low.lines) > len(upper.lines) {
		upper.lines = make([]line, len(low.lines))
	}
	bit := Hash(1) << (HashBits - low.depth)
	x.assign(h|bit, upper)
	low.shareWith(upper)

	// No split separates equal hashes, and splitting again and again would double
	// the directory each time. So a half that is still crowded grows instead.
	for _, h := range [...]Hash{h &^ bit, h | bit} {
		if g := x.segmentOf(h); int(g.count) > g.capacity()/4*3 {
			x.resize(h, 2*len(g.lines))
		}
	}
}

// merge joins h's segment with the one it was split from, if both are sparse.
func (x *index) merge(h Hash) bool {
	g := x.segmentOf(h)
	sibling := x.segmentOf(h ^ 1<<(HashBits-g.depth))
	if sibling.depth != g.depth || g.count+sibling.count > maxSegmentWords/2 {
		return false
	}
	sibling.putAll(g)
	sibling.depth--
	x.assign(h, sibling)
	return true
}

// assign gives g all the hashes that share their first g.depth bits with h.
func (x *index) assign(h Hash, g *segment) {
	d := x.directory.Load()
	span := 1 << (d.depth - g.depth)
	first := d.position(h) &^ (span - 1)
	for i := range span {
		d.routes[first+i].set(g)
	}
}
