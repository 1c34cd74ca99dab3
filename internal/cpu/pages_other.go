//go:build !linux

package cpu

import "unsafe"

// MapPages does nothing on this platform.
func MapPages(unsafe.Pointer, int) {}
