package operator

import "testing"

// SetIDsPerListing lets a small plan take several listings, until the test ends.
func SetIDsPerListing(t *testing.T, n int) {
	before := idsPerListing
	idsPerListing = n
	t.Cleanup(func() { idsPerListing = before })
}
