package journal

import (
	"errors"
	"slices"
)

// snapshotSyncBytes bounds a snapshot's unsynced data. Commits share the disk
// with it, and would otherwise wait behind one flush of the whole file.
const snapshotSyncBytes = 4 << 20

var errAbandoned = errors.New("the compaction was abandoned")

// space decides when to compact. Its fields are guarded by Log.mu.
type space struct {
	disk  int64 // the files and the buffer, without unused zeros
	live  int64 // the owner's estimate of a snapshot's size
	known bool  // live has been set up

	// The last snapshot was excess bytes larger than estimate, its value of live.
	excess, estimate int64

	compacting bool
	// The running compaction was already due at Open, so Close lets it finish.
	// Otherwise a program that only ever runs briefly would never compact.
	overdue bool
}

// expected corrects live by the last snapshot's excess, without which a low
// estimate would compact for ever. The correction shrinks with live, so that
// a queue which empties still gives its space back.
func (s *space) expected() int64 {
	live := max(s.live, 0)
	if s.excess == 0 || live >= s.estimate {
		return live + s.excess
	}
	return live + int64(float64(s.excess)*float64(live)/float64(s.estimate))
}

// AddLive changes the estimate of a snapshot's size, which starts at 0 on each
// Open. No compaction starts before the first call.
func (l *Log) AddLive(delta int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	first := !l.space.known
	l.space.known = true
	l.space.live += delta
	l.compactIfDue()
	if first {
		l.space.overdue = l.space.compacting
	}
}

// compactIfDue needs mu.
func (l *Log) compactIfDue() {
	s := &l.space
	if s.disk <= 2*s.expected()+l.opts.SlackBytes || s.compacting || !s.known || l.closed || l.failing || l.opts.NewFold == nil {
		return
	}
	s.compacting = true
	l.background.Go(func() {
		err := l.compact()
		l.mu.Lock()
		defer l.mu.Unlock()
		if err != nil && !l.abandon.Load() {
			l.fail(err)
		}
		s.compacting, s.overdue = false, false
		l.compactIfDue()
	})
}

// compact replaces all that has been appended so far with a snapshot. Traffic
// waits only for the rotation at its start and the manifest at its end.
func (l *Log) compact() error {
	var (
		m        manifest
		old      []fileRef
		estimate int64
	)
	if err := l.exclusively(func() {
		estimate = max(l.space.live, 0)
		l.rotate()
		m, old = l.manifest, slices.Clone(l.manifest.files[:len(l.manifest.files)-1])
	}); err != nil {
		return err
	}

	fold := l.opts.NewFold()
	if err := l.dir.replayFinished(&m, old, func(version int, record []byte) error {
		if l.abandon.Load() {
			return errAbandoned
		}
		return fold.Apply(version, record)
	}); err != nil {
		return err
	}
	snapshot := fileRef{kind: kindSnapshot, number: old[len(old)-1].number}
	var err error
	if snapshot.length, err = l.writeSnapshot(m.id, snapshot, fold); err != nil {
		// The space may be needed. If this fails too, the next Open removes it.
		_ = l.dir.remove([]fileRef{snapshot})
		return err
	}

	if err := l.exclusively(func() {
		l.manifest.files = slices.Replace(l.manifest.files, 0, len(old), snapshot)
		l.runOrFail(func() error { return l.dir.saveManifest(&l.manifest) })
		l.space.disk += snapshot.length - totalLength(old)
		// The new segment's header counts too: no compaction gets rid of it.
		l.space.excess, l.space.estimate = max(snapshot.length+headerBytes-estimate, 0), estimate
	}); err != nil {
		return err
	}
	return l.dir.remove(old)
}

// writeSnapshot makes a durable file of fold, and returns its length.
func (l *Log) writeSnapshot(id journalID, ref fileRef, fold Fold) (int64, error) {
	file, salt, err := l.dir.create(id, ref)
	if err != nil {
		return 0, err
	}
	defer func() { _ = file.Close() }()
	w := snapshotWriter{file: file, salt: salt, end: headerBytes}
	err = fold.Snapshot(func(record []byte) error {
		if l.abandon.Load() {
			w.err = errAbandoned
		}
		return w.add(record)
	})
	if err != nil {
		return 0, err
	}
	if err := w.flush(); err != nil {
		return 0, err
	}
	return w.end, l.dir.syncNew(file)
}

type snapshotWriter struct {
	file        File
	salt        salt
	frames      []byte
	end, synced int64
	err         error // kept, so that a fold which drops an error can't leave a hole
}

func (w *snapshotWriter) add(record []byte) error {
	if w.err == nil {
		w.err = checkRecordSize(record)
	}
	if w.err != nil {
		return w.err
	}
	w.frames = appendFrame(w.frames, record)
	if len(w.frames) < chunkBytes {
		return nil
	}
	return w.flush()
}

func (w *snapshotWriter) flush() error {
	if w.err != nil || len(w.frames) == 0 {
		return w.err
	}
	checksumFrames(w.frames, w.salt, w.end)
	_, w.err = w.file.WriteAt(w.frames, w.end)
	w.end += int64(len(w.frames))
	w.frames = w.frames[:0]
	if w.err == nil && w.end-w.synced >= snapshotSyncBytes {
		w.synced, w.err = w.end, w.file.Sync()
	}
	return w.err
}
