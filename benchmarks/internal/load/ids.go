package load

import (
	"encoding/binary"
	"encoding/hex"
	"iter"
	"strings"
)

const (
	idPrefix = "pay_0000"
	// IDBytes is the length of every id.
	IDBytes = len(idPrefix) + 16
)

// IDs is a list of 24-byte payment ids in one string. Taking an id out costs
// nothing, and the garbage collector has no pointers to follow in it.
type IDs string

// NewIDs returns n ids, from number first on. They look random, and differ
// wherever their numbers do.
func NewIDs(first, n int) IDs {
	var all strings.Builder
	all.Grow(n * IDBytes)
	var id [IDBytes]byte
	copy(id[:], idPrefix)
	for i := range n {
		var number [8]byte
		// Multiplying by an odd number scrambles without collisions.
		binary.BigEndian.PutUint64(number[:], uint64(first+i)*0x9e3779b97f4a7c15)
		hex.Encode(id[len(idPrefix):], number[:])
		all.Write(id[:])
	}
	return IDs(all.String())
}

// Len is the number of ids.
func (s IDs) Len() int { return len(s) / IDBytes }

// At returns id number i.
func (s IDs) At(i int) string { return string(s[i*IDBytes : (i+1)*IDBytes]) }

// Slice returns the ids in the half-open range [from, to).
func (s IDs) Slice(from, to int) IDs { return s[from*IDBytes : to*IDBytes] }

// Share divides the ids into nearly equal parts, and returns part i.
func (s IDs) Share(i, parts int) IDs { return s.Slice(s.Len()*i/parts, s.Len()*(i+1)/parts) }

// Batches yields the ids in batches of the given size. The last batch may be shorter.
func (s IDs) Batches(size int) iter.Seq[IDs] {
	return func(yield func(IDs) bool) {
		for from := 0; from < s.Len(); from += size {
			if !yield(s.Slice(from, min(from+size, s.Len()))) {
				return
			}
		}
	}
}

// Checksum returns the sum of the checksums of all the ids.
func (s IDs) Checksum() (sum Checksum) {
	for i := range s.Len() {
		sum += ChecksumOf(s.At(i))
	}
	return sum
}

// A Checksum identifies a set of ids, whatever their order. Checksums can be added,
// so each goroutine keeps its own and writes no shared memory until it ends.
type Checksum uint64

// ChecksumOf is the checksum of one id from NewIDs. It compiles to one load.
func ChecksumOf(id string) Checksum {
	s := id[IDBytes-8 : IDBytes]
	return Checksum(s[0]) | Checksum(s[1])<<8 | Checksum(s[2])<<16 | Checksum(s[3])<<24 |
		Checksum(s[4])<<32 | Checksum(s[5])<<40 | Checksum(s[6])<<48 | Checksum(s[7])<<56
}
