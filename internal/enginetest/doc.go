// Package enginetest holds the tests of package payq, in memory and on a journal.
// It has no code of its own. The tests reach the few unexported functions that they
// need through package testhook.
package enginetest
