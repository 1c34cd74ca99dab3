package pgtest

import (
	"errors"
	"fmt"
	"os/exec"
)

// Missing names, in one line, every program that tests need and this machine lacks.
func Missing() error {
	_, missing := findPostgres()
	if missing != nil && !errors.Is(missing, ErrNotInstalled) {
		return missing // a bad setting, which must not pass for a reason to skip
	}
	for _, find := range []func() (string, error){findBouncer, FindBrowser} {
		if _, err := find(); missing == nil {
			missing = err
		} else if err != nil {
			missing = fmt.Errorf("%w; %w", missing, err)
		}
	}
	return missing
}

// FindBrowser returns the path of Chromium, in which the admin pages are tested.
func FindBrowser() (string, error) {
	path, err := exec.LookPath("chromium")
	if err != nil {
		return "", fmt.Errorf("the browser is %w: run `apt-get install chromium`, or put chromium on PATH", ErrNotInstalled)
	}
	return path, nil
}
