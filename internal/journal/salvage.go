package journal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"

	"github.com/payq/payq/internal/spec"
)

// Read passes the records that Open would find to apply, and then calls verify. It changes
// no file. The result clean is as for Open.
func Read(dir string, apply ApplyFunc, verify func() error) (clean bool, err error) {
	d, names, lock, err := lockToRead(dir)
	if err != nil {
		return false, err
	}
	defer func() { _ = lock.Close() }()
	m, err := d.loadCurrentManifest(names)
	if err != nil || len(m.files) == 0 {
		return true, err
	}
	r, err := d.replayAll(&m, false, apply, verify)
	if err != nil {
		return false, err
	}
	return m.sealed && r.offset == m.newest().length, r.file.Close()
}

// lockToRead keeps owners out of a directory that has a journal, or what is left of one.
func lockToRead(dir string) (d *directory, names []string, lock io.Closer, err error) {
	if dir == "" {
		return nil, nil, nil, errNoDirectory
	}
	d = &directory{fs: osFS{}, path: dir, version: FormatVersion}
	if lock, err = lockShared(dir); errors.Is(err, spec.ErrLocked) {
		return nil, nil, nil, lockError(dir, err)
	}
	if err == nil {
		names, err = d.fs.List(dir)
		if err == nil && !slices.Contains(names, manifestName) && len(journalFiles(names)) == 0 {
			err = fs.ErrNotExist
		}
		if err == nil {
			return d, names, lock, nil
		}
		_ = lock.Close()
	}
	return nil, nil, nil, fmt.Errorf("payq: can't read a journal in %s: %w", dir, err)
}

// journalFiles returns the segments and snapshots among names, by rising number.
func journalFiles(names []string) (refs []fileRef) {
	for _, name := range names {
		if ref, ours := parseName(name); ours {
			refs = append(refs, ref)
		}
	}
	return refs
}

// loadCurrentManifest also checks that the manifest is there, and is no old copy.
func (d *directory) loadCurrentManifest(names []string) (manifest, error) {
	if !slices.Contains(names, manifestName) {
		return manifest{}, corruptError(d.join(manifestName), 0, errMissing)
	}
	m, err := d.loadManifest()
	if err == nil {
		_, err = d.leftovers(&m, names)
	}
	return m, err
}

// A Loss is a range of a file that Salvage couldn't use.
type Loss struct {
	File           string
	Offset, Length int64
	Cause          error
	// InLog says that the range may have held changes. A snapshot holds none, and nor does a header.
	InLog bool
}

// Salvage is like Read, but goes on after damage, and after a record that apply refuses.
// It calls lost at the place of each loss among the records.
func Salvage(ctx context.Context, dir string, apply ApplyFunc, lost func(Loss)) (clean bool, err error) {
	d, names, lock, err := lockToRead(dir)
	if err != nil {
		return false, err
	}
	defer func() { _ = lock.Close() }()
	m, manifestErr := d.loadCurrentManifest(names)
	if errors.Is(manifestErr, errors.ErrUnsupported) || errors.Is(manifestErr, fs.ErrPermission) {
		return false, manifestErr
	}
	if manifestErr != nil {
		if m, err = d.guessManifest(journalFiles(names)); err != nil {
			return false, err
		}
	}
	for i, ref := range m.files {
		s := salvager{ctx: ctx, ref: ref, apply: apply, report: lost}
		if err := s.readFile(d, &m, i < len(m.files)-1 && manifestErr == nil); err != nil {
			return false, err
		}
	}
	if manifestErr != nil {
		// Only the manifest can tell that the newest segment is there, and whole.
		lost(Loss{File: manifestName, Cause: errors.New("the list of files is missing, damaged or out of date"), InLog: true})
	}
	return m.sealed, ctx.Err()
}

// guessManifest stands in for a lost manifest. A snapshot may be unfinished as long as the
// files that it replaces are all there, so it starts from the oldest snapshot that no gap follows.
func (d *directory) guessManifest(refs []fileRef) (manifest, error) {
	m := manifest{version: d.version}
	var last uint64
	for _, ref := range refs {
		last = max(last, ref.number+uint64(ref.kind-kindSegment)) // a segment follows each snapshot
		id, version, ok := d.identify(ref)
		if ok && version > d.version {
			return m, newerFormatError(d.join(ref.name()), version, d.version)
		}
		if ok {
			m.id = id
		}
	}
	present := func(kind fileKind, number uint64) bool {
		return slices.Contains(refs, fileRef{kind: kind, number: number})
	}
	// The segments from unbroken on are all there.
	unbroken := last + 1
	for unbroken > 1 && present(kindSegment, unbroken-1) {
		unbroken--
	}
	for _, ref := range refs {
		if unbroken > 1 && ref.kind == kindSnapshot && (len(m.files) == 0 || m.files[0].number+1 < unbroken) {
			m.files = []fileRef{ref}
		}
	}
	for _, ref := range refs {
		if ref.kind != kindSegment || ref.number < m.nextNumber() {
			continue
		}
		if ref.number > m.nextNumber() {
			m.files = append(m.files, fileRef{kind: kindSegment, number: ref.number - 1}) // stands for the whole gap
		}
		m.files = append(m.files, ref)
	}
	return m, nil
}

// identify returns what a file's header says, if that is undamaged.
func (d *directory) identify(ref fileRef) (id journalID, version int, ok bool) {
	file, err := d.open(ref, false)
	if err != nil {
		return id, 0, false
	}
	defer func() { _ = file.Close() }()
	data := make([]byte, headerBytes)
	if readFull(file, data, 0) != nil {
		return id, 0, false
	}
	version = int(le.Uint32(data[len(ref.kind.magic()):]))
	copy(id[:], data[envelopeBytes:])
	_, err = parseHeader(data, &manifest{version: version, id: id}, ref)
	return id, version, err == nil
}

// A salvager reads what it can of one file.
type salvager struct {
	reader
	ctx    context.Context
	ref    fileRef
	apply  ApplyFunc
	report func(Loss)
	// candidates are the headers that the file may have. With a damaged header there is
	// one for each version, until a frame passes its checksum under one of them.
	candidates []header
}

func (s *salvager) lose(offset, end int64, cause error) {
	s.report(Loss{s.ref.name(), offset, max(end-offset, 0), cause, s.ref.kind == kindSegment})
}

// readFile reads a file, to its length in the manifest if that is known to be exact.
func (s *salvager) readFile(d *directory, m *manifest, exactLength bool) error {
	file, err := d.fs.Open(d.join(s.ref.name()), false)
	if errors.Is(err, fs.ErrNotExist) {
		s.lose(0, s.ref.length, errMissing)
		return nil
	} else if err != nil {
		return storageError(err)
	}
	defer func() { _ = file.Close() }()
	if s.limit, err = file.Size(); err != nil {
		return storageError(err)
	}
	s.file, s.offset, s.syncedEnd = zeroFilling{file}, headerBytes, s.ref.length
	if exactLength {
		s.limit = min(s.limit, s.ref.length)
	}
	s.readHeader(m, exactLength || m.sealed)

	for s.ctx.Err() == nil {
		start := s.offset
		frame, flaw, _ := s.peek()
		if flaw != nil {
			if frame = s.nextFrame(); frame == nil {
				// Past the synced length, the rest is a torn tail, as it is to Open.
				if start < s.syncedEnd {
					s.lose(start, s.syncedEnd, flaw)
				}
				return nil
			}
			if s.offset > start {
				s.lose(start, s.offset, flaw)
			}
		}
		if err := s.apply(s.version, frame[frameHeaderBytes:]); err != nil {
			s.lose(s.offset, s.offset+int64(len(frame)), err)
		}
		s.skip(len(frame))
	}
	return s.ctx.Err()
}

// readHeader reports a damaged header. The manifest has all that is needed from it, but for
// the version and, unless lengthKnown, how far the file was synced.
func (s *salvager) readHeader(m *manifest, lengthKnown bool) {
	data := make([]byte, headerBytes)
	_, _ = s.file.ReadAt(data, 0)
	h, err := parseHeader(data, m, s.ref)
	s.candidates = []header{h}
	if err != nil {
		s.candidates = nil
		for version := m.version; version > 0; version-- {
			_, salt := newHeader(version, m.id, s.ref)
			s.candidates = append(s.candidates, header{version: version, salt: salt})
		}
	}
	s.header = s.candidates[0]
	s.syncedEnd = max(s.syncedEnd, h.marks[0], h.marks[1])
	if noMarks := h.marks == [2]int64{}; noMarks || lengthKnown && slices.Contains(h.marks[:], 0) {
		s.report(Loss{File: s.ref.name(), Length: headerBytes, Cause: cmp.Or(err, errMarkDamaged)})
		if noMarks && !lengthKnown {
			s.syncedEnd = max(s.syncedEnd, s.limit, headerBytes+1)
		}
	}
}

// nextFrame moves on, byte by byte, to the next frame with a good checksum. It returns nil
// at the end of the file. The salt makes that safe, since a frame is valid at only one offset.
func (s *salvager) nextFrame() []byte {
	for ; s.limit-s.offset > frameHeaderBytes && s.ctx.Err() == nil; s.skip(1) {
		if len(s.window) < frameHeaderBytes {
			_ = s.fill(frameHeaderBytes)
		}
		if length := le.Uint32(s.window[checksumBytes:]); length == 0 || length > MaxRecordBytes {
			continue
		}
		for _, s.header = range s.candidates {
			if frame, flaw, _ := s.peek(); flaw == nil {
				s.candidates = []header{s.header}
				return frame
			}
		}
	}
	return nil
}

// zeroFilling never fails to read. It returns zeros for a block that the disk can't deliver,
// which then count as damage.
type zeroFilling struct{ File }

func (f zeroFilling) ReadAt(buf []byte, offset int64) (int, error) {
	const blockBytes = 4096
	for done := 0; done < len(buf); {
		n, _ := f.File.ReadAt(buf[done:], offset+int64(done))
		done += n
		end := min(done+blockBytes-int((offset+int64(done))%blockBytes), len(buf))
		clear(buf[done:end])
		done = end
	}
	return len(buf), nil
}
