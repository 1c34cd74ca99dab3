//go:build unix

package main

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"github.com/payq/payq/internal/journal"
)

// checkOwner keeps root from changing another user's journal. The files that a change
// creates would be private to root, and the service could no longer start.
func checkOwner(dir string) error {
	info, err := os.Stat(filepath.Join(dir, journal.ManifestName))
	if err != nil || os.Geteuid() != 0 {
		return nil // the journal is new, or opening it reports what is wrong
	}
	if owner := info.Sys().(*syscall.Stat_t).Uid; owner != 0 {
		return fmt.Errorf("%s belongs to user %d, who couldn't open it after a change by root: run payq with sudo -u '#%[2]d'", dir, owner)
	}
	return nil
}
