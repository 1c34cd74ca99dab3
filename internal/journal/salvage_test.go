package journal

import (
	"bytes"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// badSector is a file of ones, in which the second block of 4 KiB can't be read.
type badSector struct{ File }

func (badSector) ReadAt(buf []byte, offset int64) (int, error) {
	for i := range buf {
		if (offset+int64(i))/4096 == 1 {
			return i, syscall.EIO
		}
		buf[i] = 1
	}
	return len(buf), nil
}

func TestSalvageReadsAroundABlockThatTheDiskCannotDeliver(t *testing.T) {
	buf := bytes.Repeat([]byte{2}, 10_000)
	require.NoError(t, readFull(zeroFilling{badSector{}}, buf, 100))
	want := bytes.Repeat([]byte{1}, len(buf))
	clear(want[4096-100 : 8192-100])
	assert.Equal(t, want, buf)
}
