package journal

import (
	"errors"
	"fmt"
	"io"
)

// readBytes makes system calls rare, and still fits a core's cache.
const readBytes = 256 << 10

// reader replays one file.
type reader struct {
	header
	file      File
	path      string
	syncedEnd int64 // a bad frame before this offset is damage; from it on, a torn tail
	limit     int64 // where reading stops

	offset int64  // of the next frame
	window []byte // the bytes from offset on that are already read
	buf    []byte
}

// newReader checks a file's header against its entry in the manifest. Only the
// newest segment may run past the length given there, and only a segment that
// was being written when the process stopped may have a torn mark.
func newReader(file File, path string, m *manifest, ref fileRef, newest, finished bool) (*reader, error) {
	size, err := file.Size()
	if err != nil {
		return nil, storageError(err)
	}
	if size < headerBytes {
		return nil, corruptError(path, size, errCutShort)
	}
	data := make([]byte, headerBytes)
	if err := readFull(file, data, 0); err != nil {
		return nil, storageError(err)
	}
	h, err := parseHeader(data, m, ref)
	if err != nil {
		return nil, corruptError(path, 0, err)
	}
	for slot, mark := range h.marks {
		if mark == 0 && (finished || h.marks[slot^1] == 0) {
			return nil, corruptError(path, markOffset(slot), errMarkDamaged)
		}
	}
	r := &reader{header: h, file: file, path: path, syncedEnd: max(ref.length, h.marks[0], h.marks[1]), limit: size, offset: headerBytes}
	if !newest {
		r.limit = min(size, ref.length)
	}
	return r, nil
}

// replay applies every record, and leaves r.offset at the end of the last.
func (r *reader) replay(apply ApplyFunc) error {
	for {
		frame, flaw, err := r.peek()
		switch {
		case err != nil:
			return storageError(err)
		case flaw != nil && r.offset < r.syncedEnd:
			return corruptError(r.path, r.offset, flaw)
		case flaw != nil:
			return nil
		}
		if err := apply(r.version, frame[frameHeaderBytes:]); err != nil {
			return corruptError(r.path, r.offset, err)
		}
		r.skip(len(frame))
	}
}

// skip moves past bytes that are in the window.
func (r *reader) skip(bytes int) {
	r.window = r.window[bytes:]
	r.offset += int64(bytes)
}

// peek returns the frame at r.offset, or the flaw that it has, or an I/O error.
func (r *reader) peek() (frame []byte, flaw, err error) {
	if r.limit-r.offset < frameHeaderBytes {
		return nil, errCutShort, nil
	}
	if len(r.window) < frameHeaderBytes {
		if err := r.fill(frameHeaderBytes); err != nil {
			return nil, nil, err
		}
	}
	length := le.Uint32(r.window[checksumBytes:])
	if length == 0 || length > MaxRecordBytes {
		return nil, fmt.Errorf("a record can't be %d bytes long", length), nil
	}
	size := frameHeaderBytes + int(length)
	if r.limit-r.offset < int64(size) {
		return nil, errors.New("the record runs past the end of the file"), nil
	}
	if len(r.window) < size {
		if err := r.fill(size); err != nil {
			return nil, nil, err
		}
	}
	frame = r.window[:size:size]
	if le.Uint32(frame) != r.salt.checksum(r.offset, frame[checksumBytes:]) {
		return nil, errChecksum, nil
	}
	return frame, nil, nil
}

// fill extends the window to at least need bytes, which the file must have.
func (r *reader) fill(need int) error {
	size := int(min(int64(max(need, readBytes)), r.limit-r.offset))
	if len(r.buf) < size {
		r.buf = make([]byte, size)
	}
	kept := copy(r.buf, r.window)
	r.window = r.buf[:size]
	return readFull(r.file, r.window[kept:], r.offset+int64(kept))
}

// verifyTail checks that what was replayed past syncedEnd still reads back whole.
func (r *reader) verifyTail() error {
	end := r.offset
	r.offset, r.syncedEnd, r.limit, r.window = r.syncedEnd, end, end, nil
	if r.replay(func(int, []byte) error { return nil }) != nil {
		return fmt.Errorf("%s did not read back at offset %d", r.path, r.offset)
	}
	return nil
}

func readFull(file File, buf []byte, offset int64) error {
	n, err := file.ReadAt(buf, offset)
	if n == len(buf) {
		return nil
	}
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("a journal file shrank while it was read: %w", io.ErrUnexpectedEOF)
	}
	return err
}
