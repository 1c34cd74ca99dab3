package load

import (
	"flag"
	"fmt"
	"os/exec"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var releaseBinary = flag.String("release", "", "a `binary` of these same benchmarks, built against the last release of payq")

// CaseAndRelease is like Case, but then runs the same trial on the last release
// of payq, as the case "release". One program can't link two versions of a module,
// so that trial runs in the binary that the -release flag names. Without the flag it is left out.
func CaseAndRelease(b *testing.B, load, name string, trial func(b *testing.B) Sample) {
	Case(b, load, name, trial)
	if *releaseBinary != "" {
		pattern := fmt.Sprintf("^%s$/^load=%s$/^case=%s$", b.Name(), regexp.QuoteMeta(load), regexp.QuoteMeta(name))
		Case(b, load, "release", func(b *testing.B) Sample {
			output, err := exec.Command(*releaseBinary, "-test.run=^$", "-test.bench="+pattern, "-test.benchtime=1x",
				fmt.Sprint("-test.cpu=", runtime.GOMAXPROCS(0)), fmt.Sprint("-test.short=", testing.Short())).CombinedOutput()
			require.NoError(b, err, "%s", output)
			return parseSample(b, string(output))
		})
	}
}

// resultLine matches a benchmark's name and iteration count, and captures its values and units.
var resultLine = regexp.MustCompile(`(?m)^Benchmark\S+[ \t]+\d+[ \t]+(.+)$`)

// parseSample reads the output of a benchmark binary that ran exactly one trial.
func parseSample(tb testing.TB, output string) Sample {
	lines := resultLine.FindAllStringSubmatch(output, -1)
	require.Len(tb, lines, 1, "want one result in:\n%s", output)
	sample := Sample{}
	for fields := strings.Fields(lines[0][1]); len(fields) >= 2; fields = fields[2:] {
		value, err := strconv.ParseFloat(fields[0], 64)
		require.NoError(tb, err)
		sample[fields[1]] = value
	}
	return sample
}
