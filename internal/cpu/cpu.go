// Package cpu holds the code that exists only because of how processors cache
// memory. None of it changes a result.
package cpu

import "unsafe"

// CacheLine is the size in bytes of a cache line on common processors.
const CacheLine = 64

// Pad separates two groups of fields in a struct by a whole cache line, so that
// writes to one group don't evict the other from another core's cache.
type Pad [CacheLine]byte

// StackHash returns a number of the given width in bits that is mostly stable
// within a goroutine, and mostly differs between goroutines. It hashes the address
// of a local variable, so it is far cheaper than a sync.Pool. The number changes
// when a stack moves or a call is much deeper, so it is only a hint.
func StackHash(bits int) uint32 {
	const (
		minStackBits = 11 // a stack has at least 2 KiB, so two stacks differ above these bits
		goldenRatio  = 0x9E3779B1
	)
	var local byte
	return uint32(uintptr(unsafe.Pointer(&local))>>minStackBits) * goldenRatio >> (32 - bits)
}

// Address returns p as an argument for Prefetch.
func Address[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }
