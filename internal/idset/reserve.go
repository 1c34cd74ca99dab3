package idset

import (
	"unsafe"

	"github.com/payq/payq/internal/cpu"
)

// How many full-sized chunks, and segments, a Reserve keeps: 768 KiB in all.
const reserveBlocks = 8

// A Reserve holds memory that is mapped and ready, for the sets that share it.
// The page faults of new memory cost more than filling it does, and without a reserve
// a set would take them while its shard is locked. It is safe for concurrent use, and
// stays empty until a set is large.
type Reserve struct {
	chunks   chan []byte
	segments chan []line
	low      chan struct{}
}

// NewReserve returns an empty reserve.
func NewReserve() *Reserve {
	return &Reserve{make(chan []byte, reserveBlocks), make(chan []line, reserveBlocks), make(chan struct{}, 1)}
}

// Low signals that it is time to call Fill. A set never waits for that.
func (r *Reserve) Low() <-chan struct{} { return r.low }

// Fill tops the reserve up. Only one goroutine may call it.
func (r *Reserve) Fill() {
	for range reserveBlocks - len(r.chunks) {
		r.chunks <- newBlock[byte](maxChunkBytes)
	}
	for range reserveBlocks - len(r.segments) {
		r.segments <- newBlock[line](maxSegmentLines)
	}
}

// Empty gives the reserve's memory back.
func (r *Reserve) Empty() {
	for {
		select {
		case <-r.chunks:
		case <-r.segments:
		default:
			return
		}
	}
}

func (r *Reserve) chunk() []byte { return take(r, r.chunks, maxChunkBytes) }

func (r *Reserve) segment() []line { return take(r, r.segments, maxSegmentLines) }

func take[T byte | line](r *Reserve, blocks chan []T, length int) []T {
	if len(blocks) <= reserveBlocks/2 {
		select {
		case r.low <- struct{}{}:
		default:
		}
	}
	select {
	case block := <-blocks:
		return block
	default:
		return newBlock[T](length)
	}
}

func newBlock[T byte | line](length int) []T {
	block := make([]T, length)
	cpu.MapPages(unsafe.Pointer(&block[0]), length*int(unsafe.Sizeof(block[0])))
	return block
}
