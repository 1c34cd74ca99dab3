package spec

import (
	"fmt"
	"reflect"
)

// CheckQueue refuses a queue that is nil, or an interface around a nil pointer.
func CheckQueue[Q comparable](q Q) error {
	var none Q
	switch {
	case q == none:
		return Invalid("the queue is nil")
	case HoldsNilPointer(q):
		return Invalid(fmt.Sprintf("the queue is a nil %T", q))
	}
	return nil
}

// HoldsNilPointer reports whether an interface holds a nil pointer, which == nil
// misses. Calling its methods could panic on a goroutine where the user can't recover.
func HoldsNilPointer[I any](value I) bool {
	v := reflect.ValueOf(value)
	return v.Kind() == reflect.Pointer && v.IsNil()
}
