// Package idset is the set of all ids that one shard knows, finished or not.
//
// One hash index holds both kinds, so a submit costs one cache miss. For an unfinished
// id the index points to a slot in the caller's storage, which has the id's text. A
// finished id is copied into a block of bytes, which the garbage collector doesn't scan.
// Ids are always compared whole: a hash only says where to look.
package idset

import (
	"hash/maphash"
	"iter"
	"math"
)

// Never is the ForgetAt of an id that is remembered for ever.
const Never = math.MaxInt64

// Hash places an id in the index.
type Hash uint32

// HashBits is the width of a Hash.
const HashBits = 28

// Hasher hashes ids under a random seed, because they come from outside and
// could otherwise be chosen to collide. It is safe for concurrent use.
type Hasher struct{ seed maphash.Seed }

// NewHasher returns a hasher with a new seed.
func NewHasher() Hasher { return Hasher{maphash.MakeSeed()} }

// Hash returns the hash of id.
func (h Hasher) Hash(id string) Hash { return Hash(maphash.String(h.seed, id) >> refBits) }

func (h Hasher) hashBytes(id []byte) Hash { return Hash(maphash.Bytes(h.seed, id) >> refBits) }

// Slots is the caller's storage of unfinished ids.
type Slots interface {
	ID(slot uint32) string
}

// Finished is what is remembered beside a finished id.
type Finished struct {
	State       uint8 // from 1 to 127
	Fingerprint uint64
	ForgetAt    int64  // from this time on the id is unknown
	Outcome     []byte // any bytes, mostly none; the set stores a copy, and returns its own
}

// Ref is the result of a search. The zero Ref says that the id is unknown.
type Ref uint64

// Slot returns the slot of an unfinished id, and whether the id is one.
func (r Ref) Slot() (uint32, bool) { return uint32(r >> 1), r&1 != 0 }

func (r Ref) address() address { return address(r & (1<<refBits - 1) >> 1) }

func slotWord(h Hash, slot uint32) word { return word(h)<<refBits | word(slot)<<1 | 1 }

func recordWord(h Hash, a address) word { return word(h)<<refBits | word(a)<<1 }

// Set is a set of ids of at most 255 bytes. It is not safe for concurrent use.
type Set struct {
	index  index
	hasher Hasher
	slots  Slots
	store  store
}

// Init makes s an empty set. Every Hash given to it must come from hasher.
func (s *Set) Init(hasher Hasher, reserve *Reserve, slots Slots) {
	s.hasher, s.slots, s.index.reserve, s.store.reserve = hasher, slots, reserve, reserve
	s.index.reset(&segment{lines: make([]line, 1)})
}

// Prefetch starts loading the memory that a coming Find or Finish will read, and in the
// same call one address of the caller's. Unlike the other methods, it can be called at any
// time and from any goroutine.
func (s *Set) Prefetch(h Hash, also uintptr) { s.index.prefetch(h, also) }

// Find looks for id. A finished id is unknown from its ForgetAt on, whether or not
// Forget has run.
func (s *Set) Find(h Hash, id string, now int64) Ref {
	g := s.index.segmentOf(h)
	if l := &g.lines[g.home(h)]; !l.full() && !l.holds(h) {
		return 0 // nearly every new id
	}
	return s.search(g, h, id, now)
}

func (s *Set) search(g *segment, h Hash, id string, now int64) Ref {
	for i := g.home(h); ; i = g.next(i) {
		for _, w := range &g.lines[i] {
			if w != 0 && w.hash() == h && s.matches(Ref(w), id, now) {
				return Ref(w)
			}
		}
		if !g.lines[i].full() {
			return 0
		}
	}
}

func (s *Set) matches(ref Ref, id string, now int64) bool {
	if slot, ok := ref.Slot(); ok {
		return s.slots.ID(slot) == id
	}
	r, c := s.store.at(ref.address())
	return now < c.forgetAt && string(r.id()) == id
}

// Finished returns what is remembered of a finished id that Find found.
func (s *Set) Finished(ref Ref) Finished {
	r, c := s.store.at(ref.address())
	return r.finished(c.forgetAt)
}

// Full reports whether the set might lack the addresses to finish this many unfinished
// ids and one more. That takes over 100 GiB of finished ids.
func (s *Set) Full(unfinished int) bool {
	// A full-sized chunk holds over 128 of even the longest ids. An eighth of the chunk
	// numbers is set aside for smaller chunks, and for outcomes.
	return len(s.store.chunks)-len(s.store.vacant)+unfinished/128 >= maxChunks/8*7
}

// Add adds an unknown id as unfinished.
func (s *Set) Add(h Hash, slot uint32) { s.index.insert(slotWord(h, slot)) }

// Finish turns the unfinished id in slot into a finished one.
func (s *Set) Finish(h Hash, slot uint32, id string, f *Finished) {
	s.index.replace(slotWord(h, slot), recordWord(h, s.store.add(id, f)))
}

// AddFinished adds an unknown id as finished.
func (s *Set) AddFinished(h Hash, id string, f *Finished) {
	s.index.insert(recordWord(h, s.store.add(id, f)))
}

// Drop forgets, ahead of its time, a finished id that Find found.
func (s *Set) Drop(ref Ref) {
	r, c := s.store.at(ref.address())
	s.index.remove(word(ref))
	r[1] = r[1]&flagOutcome | stateDropped
	c.ids--
}

// NextForget returns the earliest time at which Forget has work to do.
func (s *Set) NextForget() int64 {
	if len(s.store.cohorts) == 0 {
		return Never
	}
	return s.store.cohorts[0].forgetAt
}

// Forget gives back the memory of some ids whose time has come: at most one
// chunk's worth, to keep the call short. It returns their number, and their total length
// with their outcomes.
func (s *Set) Forget(now int64) (ids, idBytes int) {
	if now < s.NextForget() {
		return 0, 0
	}
	s.store.closeTail()
	c := s.store.cohorts[0]
	for offset, r := range records(s.store.chunks[c.chunks[0]].bytes) {
		s.index.remove(recordWord(s.hasher.hashBytes(r.id()), addressOf(c.chunks[0], offset)))
		ids, idBytes = ids+1, idBytes+len(r.id())+len(r.outcome())
	}
	c.ids -= ids
	s.store.dropChunk()
	return ids, idBytes
}

// Remembered counts the finished ids that are known at now.
func (s *Set) Remembered(now int64) (ids int) {
	s.store.closeTail()
	for _, c := range s.store.cohorts {
		if now < c.forgetAt {
			ids += c.ids
		}
	}
	return ids
}

// A Block is up to 64 KiB of finished ids that are forgotten at the same time. It shares
// the set's memory, in which only Drop ever changes a finished id. So it can be read
// while the set goes on being used in any other way.
type Block struct {
	ForgetAt int64
	bytes    []byte
}

// Blocks returns the finished ids that are known at now, without copying them.
func (s *Set) Blocks(now int64) (blocks []Block) {
	s.store.closeTail()
	for _, c := range s.store.cohorts {
		for _, number := range c.chunks {
			if now < c.forgetAt {
				blocks = append(blocks, Block{c.forgetAt, s.store.chunks[number].bytes})
			}
		}
	}
	return blocks
}

// All yields the block's ids. Their bytes must not be changed.
func (b Block) All() iter.Seq2[[]byte, Finished] {
	return func(yield func([]byte, Finished) bool) {
		for _, r := range records(b.bytes) {
			if !yield(r.id(), r.finished(b.ForgetAt)) {
				return
			}
		}
	}
}
