package journal

const (
	// chunkBytes holds a typical batch, so that it takes one write.
	chunkBytes = 128 << 10
	// Chunks start at this size and double, so that a quiet log stays small.
	firstChunkBytes = 4 << 10
	// spareChunks bounds what an idle log keeps, at 512 KiB.
	spareChunks = 4
)

// buffer holds the frames that are appended but not yet written. It grows by
// chunks, so that an append never copies earlier frames under the caller's lock.
// No frame spans two chunks.
type buffer struct {
	last      []byte // the chunk that takes new frames
	size      int
	chunks    [][]byte // those before last
	chunkSize int      // of new chunks
	spare     [][]byte
	spareList [][]byte // empty; the next value of chunks
}

func (b *buffer) add(record []byte) {
	need := frameHeaderBytes + len(record)
	if cap(b.last)-len(b.last) < need {
		b.startChunk(need)
	}
	b.last = appendFrame(b.last, record)
	b.size += need
}

// startChunk gives last room for need bytes.
func (b *buffer) startChunk(need int) {
	if b.last != nil {
		b.chunks = append(b.chunks, b.last)
	}
	for b.chunkSize < min(b.size+need, chunkBytes) {
		b.chunkSize, b.spare = max(2*b.chunkSize, firstChunkBytes), nil
	}
	if n := len(b.spare); n > 0 && need <= b.chunkSize {
		b.last, b.spare = b.spare[n-1], b.spare[:n-1]
	} else {
		b.last = make([]byte, 0, max(need, b.chunkSize))
	}
}

// take empties the buffer, which must hold a frame. The caller gives the chunks back with recycle.
func (b *buffer) take() [][]byte {
	chunks := append(b.chunks, b.last)
	b.last, b.chunks, b.spareList, b.size = nil, b.spareList, nil, 0
	return chunks
}

func (b *buffer) recycle(chunks [][]byte) {
	for _, chunk := range chunks {
		if cap(chunk) == b.chunkSize && len(b.spare) < spareChunks {
			b.spare = append(b.spare, chunk[:0])
		}
	}
	clear(chunks)
	b.spareList = chunks[:0]
}
