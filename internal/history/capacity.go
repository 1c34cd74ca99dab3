package history

import (
	"slices"
	"time"
)

// checkCapacity compares the capacity with the fewest payments that the queue
// can have held after each acceptance, and the most during each refusal.
func (c *checker) checkCapacity() {
	var mayEnter, entered, mayLeave, left []time.Duration
	for _, p := range c.payments {
		if p.accept != nil {
			mayEnter, entered = append(mayEnter, p.accept.Start), append(entered, p.acceptedBy)
			mayLeave, left = append(mayLeave, p.finishFrom), append(left, p.finishBy)
		} else if p.audit == nil && slices.ContainsFunc(p.submits, (*Event).mayHaveWorked) {
			// Nothing shows whether a submit of unknown outcome took up room.
			mayEnter = append(mayEnter, slices.MinFunc(p.submits, byStart).Start)
		}
	}
	if c.Capacity > 0 {
		for _, instants := range [][]time.Duration{mayEnter, entered, mayLeave, left} {
			slices.Sort(instants)
		}
		for _, p := range c.payments {
			if p.accept == nil {
				continue
			}
			if held := countBefore(entered, p.acceptedBy+1) - countBefore(mayLeave, p.acceptedBy+1); held > c.Capacity {
				c.report(ExactCapacity, p, "the queue held at least %d payments, with a capacity of %d", held, c.Capacity)
			}
		}
	}
	for _, e := range c.refusals {
		if c.Capacity == 0 {
			c.report(ExactCapacity, c.byID[e.ID], "a queue without a capacity was full")
		} else if held := countBefore(mayEnter, e.End+1) - countBefore(left, e.Start); held < c.Capacity {
			c.report(ExactCapacity, c.byID[e.ID], "the queue was full with at most %d payments, of a capacity of %d", held, c.Capacity)
		}
	}
}

func countBefore(sorted []time.Duration, t time.Duration) int {
	n, _ := slices.BinarySearch(sorted, t)
	return n
}
