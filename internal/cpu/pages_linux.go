package cpu

import (
	"syscall"
	"unsafe"
)

const populateWrite = 23 // MADV_POPULATE_WRITE, from Linux 5.14

// MapPages maps fresh memory that is about to be filled, in one system call where
// each page would fault. It is only a hint, and changes no byte.
func MapPages(start unsafe.Pointer, bytes int) {
	_ = syscall.Madvise(unsafe.Slice((*byte)(start), bytes), populateWrite)
}
