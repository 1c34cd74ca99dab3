package enginetest

import (
	"errors"
	"strings"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/journal"
	"github.com/payq/payq/internal/testhook"
)

var engine = testhook.Registered.(testhook.Engine[payq.Config, *payq.Queue])

// compact replaces a stopped journal's records with a snapshot, as its queue might
// have done just before it stopped. A journal that wasn't sealed stays so.
func compact(dir string, fs journal.FS) error {
	frozen := &freezingFS{FS: fs}
	log, clean, err := journal.Open(dir, journal.Options{
		FS:         frozen,
		SlackBytes: 1,
		NewFold:    engine.NewFold,
	}, func(int, []byte) error { return nil })
	if err != nil {
		return err
	}
	*frozen = freezingFS{FS: fs, unsealed: !clean}
	log.AddLive(0) // due at once, so Close waits for it
	if err := log.Close(); err != nil && !errors.Is(err, errFrozen) {
		return err
	}
	if !frozen.compacted {
		return errors.New("the journal was not compacted")
	}
	return nil
}

var errFrozen = errors.New("the journal must stay unsealed")

// freezingFS can refuse the manifest that follows a compaction, which is the seal.
type freezingFS struct {
	journal.FS
	unsealed, compacted bool
}

func (f *freezingFS) Remove(path string) error {
	f.compacted = f.compacted || strings.HasSuffix(path, ".log")
	return f.FS.Remove(path)
}

func (f *freezingFS) Rename(from, to string) error {
	if f.unsealed && f.compacted {
		return errFrozen
	}
	return f.FS.Rename(from, to)
}
