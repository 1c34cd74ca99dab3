package journal

import (
	"cmp"
	"errors"
	"slices"
)

// snapshotSyncBytes bounds a snapshot's unsynced data. Commits share the disk
// with it, and would otherwise wait behind one flush of the whole file.
const snapshotSyncBytes = 4 << 20

var errAbandoned = errors.New("the compaction was abandoned")

// A SnapshotFunc emits records that take the place of all those appended before the call.
//
// Appends go on meanwhile, and a replay gets them after the snapshot. Everything that is
// appended before the function returns is synced before the snapshot is used. So the
// snapshot may already show some of those changes, if applying them again does no harm.
//
// It must stop at emit's first error. Emit doesn't keep the record, and may wait for I/O.
// An empty record adds nothing, and only asks whether to stop.
type SnapshotFunc func(emit func(record []byte) error) error

// Compact replaces all that has been appended so far with a snapshot. Traffic waits only
// for the rotation at its start and the manifest at its end. After an error the old files
// are still in use. Only one call may run at a time, EnableCompaction's included.
func (l *Log) Compact(snapshot SnapshotFunc) error {
	return errors.Join(l.compact(snapshot), l.discardAll())
}

// compact leaves it to its caller to delete the old files, or the snapshot if it fails.
func (l *Log) compact(snapshot SnapshotFunc) error {
	var (
		w        *snapshotWriter
		old      []fileRef
		estimate int64
	)
	err := l.exclusively(func() error {
		if !l.activeIsFresh() {
			if err := l.rotate(); err != nil {
				return err
			}
		}
		old, estimate = slices.Clone(l.manifest.files[:len(l.manifest.files)-1]), l.space.live
		w = &snapshotWriter{ref: fileRef{kind: kindSnapshot, number: old[len(old)-1].number, length: headerBytes}}
		return l.changeFiles(func() error { return l.temporary.begin(l.manifest.id, w) })
	})
	if err != nil {
		return err
	}
	if err := l.writeSnapshot(w, snapshot); err != nil {
		return err
	}
	return l.exclusively(func() error {
		// The snapshot may show any change that has been appended by now. After Close has
		// begun it may also show changes that were never appended.
		l.syncSegment()
		if l.stopping.Load() {
			return errAbandoned
		}
		next := l.manifest
		next.files = slices.Concat([]fileRef{w.ref}, next.files[len(old):])
		var spares, obsolete []fileRef
		for _, ref := range old {
			if l.opts.KeepSpares && ref.kind == kindSegment && ref.length > l.opts.SegmentBytes/2 {
				spares = append(spares, ref)
			} else {
				obsolete = append(obsolete, ref)
			}
		}
		if err := l.changeFiles(func() error { return l.temporary.commit(&next, obsolete) }); err != nil {
			return err
		}
		s := &l.space
		l.manifest = next
		s.spares, s.spareBytes = append(s.spares, spares...), s.spareBytes+totalLength(spares)
		s.disk += w.ref.length - totalLength(old)
		s.estimate = max(estimate, s.live, 0)
		s.excess = max(w.ref.length+headerBytes-s.estimate, 0) // no compaction gets rid of the segment's header
		return nil
	})
}

// activeIsFresh reports whether the active segment follows another and has no records yet,
// so that attempts which keep failing don't add a segment each. It needs both roles and mu.
func (l *Log) activeIsFresh() bool {
	files := l.manifest.files
	return l.active.end == headerBytes && l.buffer.size == 0 && len(files) > 1 && files[len(files)-2].kind == kindSegment
}

// writeSnapshot fills w's file, and makes it durable.
func (l *Log) writeSnapshot(w *snapshotWriter, snapshot SnapshotFunc) error {
	var failed error // kept, so that a function which drops an error can't leave a hole
	err := snapshot(func(record []byte) error {
		if l.stopping.Load() {
			failed = errAbandoned
		}
		if failed != nil || len(record) == 0 {
			return failed
		}
		if failed = checkRecordSize(record); failed == nil {
			w.frames = appendFrame(w.frames, record)
		}
		if failed == nil && len(w.frames) >= chunkBytes {
			failed = l.temporary.use(w.flush)
		}
		return failed
	})
	if err := cmp.Or(err, failed); err != nil {
		return err
	}
	return l.temporary.use(func() error {
		if err := w.flush(); err != nil {
			return err
		}
		return l.dir.syncNew(w.file)
	})
}

type snapshotWriter struct {
	ref    fileRef // its length is what has been written
	file   File
	salt   salt
	frames []byte
	synced int64
}

func (w *snapshotWriter) flush() error {
	checksumFrames(w.frames, w.salt, w.ref.length)
	if _, err := w.file.WriteAt(w.frames, w.ref.length); err != nil {
		return err
	}
	w.ref.length += int64(len(w.frames))
	w.frames = w.frames[:0]
	if w.ref.length-w.synced < snapshotSyncBytes {
		return nil
	}
	w.synced = w.ref.length
	return w.file.Sync()
}

// temporaryFiles are the files that take up space although the manifest doesn't list them:
// a snapshot that is being written, and files that are still to be deleted. When the disk
// is full, the log's writer discards them to make room for itself.
type temporaryFiles struct {
	dir *directory
	// held is a mutex for the fields below and for I/O on those files. It is a channel, so
	// that synctest sees a waiter as blocked. It comes after the roles in the lock order.
	held     chan struct{}
	snapshot *snapshotWriter // nil once it is committed or discarded
	obsolete []fileRef
}

func (t *temporaryFiles) lock()   { t.held <- struct{}{} }
func (t *temporaryFiles) unlock() { <-t.held }

// begin creates w's file.
func (t *temporaryFiles) begin(id journalID, w *snapshotWriter) (err error) {
	t.lock()
	defer t.unlock()
	t.obsolete = slices.DeleteFunc(t.obsolete, w.ref.sameFile) // an earlier attempt's
	if w.file, w.salt, err = t.dir.create(id, w.ref); err != nil {
		t.obsolete = append(t.obsolete, w.ref)
		return err
	}
	t.snapshot = w
	return nil
}

// add leaves a file for the next discard.
func (t *temporaryFiles) add(ref fileRef) {
	t.lock()
	defer t.unlock()
	t.obsolete = append(t.obsolete, ref)
}

// use runs io on the snapshot, unless that has been discarded.
func (t *temporaryFiles) use(io func() error) error {
	t.lock()
	defer t.unlock()
	if t.snapshot == nil {
		return errAbandoned
	}
	return io()
}

// commit saves a manifest that lists the snapshot in place of the old files.
func (t *temporaryFiles) commit(m *manifest, old []fileRef) error {
	return t.use(func() error {
		w := t.snapshot
		t.snapshot = nil
		_ = w.file.Close() // it is synced
		err := t.dir.saveManifest(m)
		if err == nil {
			t.obsolete = append(t.obsolete, old...)
		} else if !errors.Is(err, errManifestInDoubt) {
			t.obsolete = append(t.obsolete, w.ref)
		}
		return err
	})
}

// discard gives up the snapshot, if there is one, and deletes the obsolete files and those in
// more. Any that it can't delete are kept for the next call.
func (t *temporaryFiles) discard(more []fileRef) (err error) {
	t.lock()
	defer t.unlock()
	if w := t.snapshot; w != nil {
		_ = w.file.Close()
		t.snapshot, t.obsolete = nil, append(t.obsolete, w.ref)
	}
	t.obsolete, err = t.dir.remove(append(t.obsolete, more...))
	return err
}
