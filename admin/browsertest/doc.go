// Package browsertest tests the admin pages in headless Chromium. It is a module of its own,
// so that the library doesn't depend on a browser's driver.
//
// To look at the pages, run go test -screenshots DIR.
package browsertest
