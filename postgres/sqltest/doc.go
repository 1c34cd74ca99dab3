// Package sqltest tests the transactions of package postgres on a real server. Each test
// runs over four drivers: pgx, pgx's stdlib driver, lib/pq and GORM.
//
// It is a module of its own so that users of package postgres download neither lib/pq nor GORM.
package sqltest
