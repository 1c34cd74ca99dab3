//go:build !((amd64 || arm64) && gc && !purego)

package cpu

// Prefetch does nothing on this platform.
func Prefetch(_, _, _ uintptr) {}
