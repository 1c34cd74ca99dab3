package operator

import (
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"
)

// Safe returns text that can be shown on one line of a page, a terminal or a log. It writes
// control characters, invisible ones such as bidirectional overrides, and bytes that aren't
// UTF-8 as Go escapes: \n, \u202e, \xff.
func Safe(text string) string {
	var safe strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if unicode.IsGraphic(r) && (r != utf8.RuneError || size > 1) {
			safe.WriteString(text[:size])
		} else {
			safe.WriteString(strings.Trim(strconv.QuoteToASCII(text[:size]), `"`))
		}
		text = text[size:]
	}
	return safe.String()
}

// password matches the password in a URL and in a connection string of keys and values.
var password = regexp.MustCompile(`(?i)(://[^\s:/]*:)\S*(@)|(password\s*=\s*)(?:'(?:\\.|[^'])*'|\S+)`)

// SafeError returns an error's message as Safe does, and without any database password.
func SafeError(err error) string {
	return Safe(password.ReplaceAllString(err.Error(), "${1}${3}xxxxx${2}"))
}

// FormatTime writes a time to the second, with its zone.
func FormatTime(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05 UTC") }
