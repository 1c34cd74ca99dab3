// Package faulttest holds tests only. They break real servers and real worker
// processes under load, and check that package postgres keeps its promises.
//
// With -every-message, the tests of frozen clients try every message of every call.
package faulttest
