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
	require.NoError(t, readFull(&zeroFilling{File: badSector{}}, buf, 100))
	want := bytes.Repeat([]byte{1}, len(buf))
	clear(want[4096-100 : 8192-100])
	assert.Equal(t, want, buf)
}

// badSectorFS opens every file as a new segment of three blocks, of which the second can't be read.
type badSectorFS struct{ FS }

func (badSectorFS) Open(string, bool) (File, error) { return segmentWithBadSector{}, nil }

type segmentWithBadSector struct{ badSector }

var firstSegment = fileRef{kind: kindSegment, number: 1, length: headerBytes}

func (segmentWithBadSector) Size() (int64, error) { return 3 * 4096, nil }
func (segmentWithBadSector) Close() error         { return nil }

func (f segmentWithBadSector) ReadAt(buf []byte, offset int64) (int, error) {
	if offset == 0 {
		header, _ := newHeader(FormatVersion, journalID{}, firstSegment)
		return copy(buf, header), nil
	}
	return f.badSector.ReadAt(buf, offset)
}

type lossList []Loss

func (*lossList) Apply(int, []byte) error     { return nil }
func (*lossList) WellFormed(int, []byte) bool { return true }
func (l *lossList) Lose(loss Loss)            { *l = append(*l, loss) }

func TestSalvageDoesNotTakeAnUnreadableBlockForATornTail(t *testing.T) {
	var lost lossList
	s := salvageReader{ctx: t.Context(), ref: firstSegment, to: &lost}
	_, err := s.readFile(&directory{fs: badSectorFS{}}, &manifest{version: FormatVersion}, false)
	require.NoError(t, err)
	require.Len(t, lost, 1)
	assert.True(t, lost[0].InLog)
	assert.EqualValues(t, 2*4096, lost[0].Offset+lost[0].Length)
}
