package main

import (
	"errors"
	"os"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"
)

var (
	// One slash is enough, because a URL that was given as a path comes back cleaned.
	urlCredentials  = regexp.MustCompile(`(:/+).*@`)
	keywordPassword = regexp.MustCompile(`(?is)(password\s*=).*`)
)

// token is trimmed, because one that was read from a file often ends in a line break.
func token() string { return strings.TrimSpace(os.Getenv("PAYQ_TOKEN")) }

// redact hides the secrets in an error's text. They get there when a connection string
// is typed in the wrong place, or when a server repeats what it was sent.
func redact(message string) string {
	message = urlCredentials.ReplaceAllString(message, "${1}xxxxx@")
	message = keywordPassword.ReplaceAllString(message, "${1}xxxxx")
	if secret := token(); secret != "" {
		message = strings.ReplaceAll(message, secret, "xxxxx")
	}
	return message
}

// parseDatabase reads --db. Its errors never quote the text, since nobody can tell which
// part of a malformed connection string is the password.
func parseDatabase(text string) (*pgxpool.Config, error) {
	if scheme, rest, ok := strings.Cut(text, "://"); ok && !strings.Contains(scheme, "=") {
		if scheme != "postgres" && scheme != "postgresql" {
			return nil, usagef("--db takes a URL that begins with postgres://")
		}
		// Part of such a password would be taken for the host or the database, which errors name.
		if at := strings.LastIndex(rest, "@"); at >= 0 && strings.ContainsAny(rest[:at], "@/?") {
			return nil, usagef("--db is ambiguous: in a user's name or a password, write @ as %%40, / as %%2F and ? as %%3F")
		}
	}
	cfg, err := pgxpool.ParseConfig(text)
	if file := new(os.PathError); errors.As(err, &file) {
		return nil, file // a certificate or a service file
	} else if err != nil {
		return nil, usagef("--db, or one of the PG variables of the environment, isn't a valid PostgreSQL connection setting (it isn't shown, since it may hold a password)")
	}
	return cfg, nil
}
