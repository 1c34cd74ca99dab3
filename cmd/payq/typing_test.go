package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAFlagAfterTheDoubleDashIsNotTakenForAnID(t *testing.T) {
	f := inJournal(t, dead("-7", "x"), dead("-8", "x"))
	for _, flag := range []string{"--dry-run", "--queue=other", "-h"} {
		assert.Contains(t, f.run(t, 2, "cancel", "--yes", "--", "-7", flag).log, "flags go before --")
	}
	f.requireStates(t, "-7", "dead")
	f.run(t, 0, "cancel", "--yes", "--", "-7", "-8")
}

func TestARepeatedFlagDoesNotReplaceTheFirst(t *testing.T) {
	f := inJournal(t, append(stuckGroup("a"), stuckGroup("b")...)...)
	for _, command := range []string{"cancel --group a --group b", "cancel --reason timeout --reason declined", "cancel a-capture --dir " + f[1]} {
		assert.Contains(t, f.run(t, 2, strings.Fields(command+" --yes")...).log, "only once", command)
	}
	f.requireStates(t, "a-capture", "blocked", "b-authorize", "dead")
}

func TestDurationsCanBeInDays(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"90s": 90 * time.Second, " 2h ": 2 * time.Hour, "1h 30m": 90 * time.Minute,
		"1d": 24 * time.Hour, "1.5d": 36 * time.Hour, "2d12h": 60 * time.Hour, "3650d": 87600 * time.Hour,
	} {
		d, err := parseDuration(text)
		assert.NoError(t, err, text)
		assert.Equal(t, want, d, text)
	}
	for _, text := range []string{"", "d", "0d", "-1d", "1d-1h", "1h1d", "1d2", "1 2h", "3651d", "213504d", "1day", "1M"} {
		_, err := parseDuration(text)
		assert.Error(t, err, text)
	}
	_, err := parseDuration("90")
	assert.ErrorContains(t, err, "needs a unit")
}

func TestStatesAndAddressesAreReadAsTyped(t *testing.T) {
	f := inService(t, outage(1)...)
	for _, state := range []string{"inflight", "in flight", "IN_FLIGHT", " DEAD\r"} {
		f.run(t, 0, "list", state)
	}
	for _, address := range []string{f[1] + "/", " " + f[1] + "\r"} {
		flags{"--url", address}.requireStates(t, " p-0 ", "dead")
	}
	db := inPostgres(t)
	db[1] = " " + db[1] + "\r"
	db.run(t, 0, "stats")
}

func TestATildeThatTheShellLeftMeansHome(t *testing.T) {
	home, f := t.TempDir(), inJournal(t, outage(1)...)
	t.Setenv("HOME", home)
	t.Setenv("USERPROFILE", home)
	t.Chdir(t.TempDir())
	f.run(t, 0, "export", "~/backup")
	flags{"--dir=~/restored"}.run(t, 0, "import", "~/backup", "--yes")
	flags{"--dir", filepath.Join(home, "restored")}.requireStates(t, "p-0", "dead")
	assert.NoDirExists(t, "~")
}

func TestMistakesGetAHint(t *testing.T) {
	f := inJournal(t, outage(1)...)
	assert.Contains(t, f.run(t, 0, "redrive", "--reason", "gateway timeout (request #)").log, "--pattern")
	assert.Contains(t, f.run(t, 2, "cancel", "--reason", "card", "expired").log, "quotes")
	assert.Contains(t, f.run(t, 2, "list", "dead", "--reason", "card", "expired").log, `"expired"`)
	assert.Contains(t, f.run(t, 2, "list", "completed").log, "payq show")
	assert.Contains(t, f.run(t, 0, "group", "typo").log, `"typo" has no unfinished payments`)
	assert.NotContains(t, f.run(t, 1, "export", filepath.Join(t.TempDir(), "typo", "backup")).log, ".partial")

	parent := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(parent, "payments"), 0o700))
	assert.Contains(t, flags{"--dir", parent}.run(t, 1, "stats").log, "there is no journal in "+parent)
}

func TestHelpOnAnUnknownTopicIsBadUsage(t *testing.T) {
	for command, want := range map[string]string{
		"help nonsense": `unknown command "nonsense"`, "help stat": "did you mean stats",
		"completion nonsense": "bash, fish, powershell or zsh", "completion": "bash, fish, powershell or zsh",
	} {
		r := flags{}.run(t, 2, strings.Fields(command)...)
		assert.Contains(t, r.log, want)
		assert.Empty(t, r.out)
	}
	assert.Contains(t, flags{}.run(t, 0, "__complete", "--dir", "payments", "list", "").out, "in_flight")
	assert.Contains(t, flags{}.run(t, 0, "help", "completion", "zsh").out, "compinit")
}
