// Package benchmarks measures payq against its speed and memory targets. It
// holds only benchmarks: README.md gives the method and the commands.
package benchmarks
