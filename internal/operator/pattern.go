package operator

import (
	"strings"
	"unicode"
)

const (
	placeholder     = "#"
	maxPatternRunes = 200 // the end of a long reason may have been cut anywhere
)

// pattern returns a payment's reason with a placeholder for each number and id in it, so
// that the dead letters of one outage share a pattern. The result is safe to show, and has
// single spaces only, so a browser's form returns it unchanged.
func pattern(p Payment) string {
	out := make([]byte, 0, len(p.Reason))
	previous := ""
	for rest := strings.Join(strings.Fields(p.Reason), " "); rest != ""; {
		var gap, word string
		gap, rest = cutWhile(rest, func(r rune) bool { return !inWord(r) || r == '.' })
		word, _ = cutWhile(rest, inWord)
		word = strings.TrimRight(word, ".")
		rest = rest[len(word):]
		switch {
		case word == "" || word != p.ID && word != p.Group && !looksLikeID(word) && !labelsID(previous, gap):
			out = append(append(out, gap...), word...)
		case len(out) > 0 && out[len(out)-1] == placeholder[0] && strings.Trim(gap, ":, ") == "":
			// The parts of an address, a time or a list share one placeholder.
		default:
			out = append(append(out, gap...), placeholder...)
		}
		previous = word
	}
	text := string(out)
	if len(text) > maxPatternRunes {
		if runes := []rune(text); len(runes) > maxPatternRunes {
			text = string(runes[:maxPatternRunes]) + "…"
		}
	}
	if text == "" {
		return "(no reason)"
	}
	return Safe(text)
}

func cutWhile(s string, keep func(rune) bool) (kept, rest string) {
	rest = strings.TrimLeftFunc(s, keep)
	return s[:len(s)-len(rest)], rest
}

// inWord accepts the characters of numbers, UUIDs, base64 and paths.
func inWord(r rune) bool {
	return r <= unicode.MaxASCII && unicode.IsLetter(r) || unicode.IsDigit(r) || strings.ContainsRune("_-+/.@%µ", r)
}

// looksLikeID accepts a word with a digit. Some random ids have none, so it also accepts
// a word in hexadecimal, and one with more capitals than a name in camel case has.
func looksLikeID(word string) bool {
	var upper, lower int
	for _, r := range word {
		switch {
		case unicode.IsDigit(r):
			return true
		case unicode.IsUpper(r):
			upper++
		case unicode.IsLower(r):
			lower++
		}
	}
	return strings.HasPrefix(word, "req_") ||
		len(word) >= 8 && strings.Trim(word, "abcdefABCDEF") == "" ||
		len(word) >= 8 && lower > 0 && upper >= 3 && upper*3 >= lower
}

// labelsID reports whether a word and the punctuation after it announce an id, as `request_id=` does.
func labelsID(word, gap string) bool {
	if !strings.ContainsAny(gap, ":=") {
		return false
	}
	last := word[strings.LastIndexAny(word, "_-")+1:]
	return strings.EqualFold(last, "id") || strings.HasSuffix(word, "Id") || strings.HasSuffix(word, "ID") && word != strings.ToUpper(word)
}
