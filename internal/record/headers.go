package record

import "encoding/binary"

// Headers are a payment's headers, packed as in a record: each key and then its value,
// as texts. The queue keeps them in this form too, since one short string is far
// cheaper to store than a copy of a map.
type Headers struct {
	count int
	texts string
}

// PackHeaders returns a packed copy of m.
func PackHeaders(m map[string]string) Headers {
	b := make([]byte, 0, 256) // on the stack, and enough for a trace context
	for key, value := range m {
		b = appendText(appendText(b, key), value)
	}
	return Headers{len(m), string(b)}
}

// Size returns the length of the packed form, which is above that of all keys and values.
func (h Headers) Size() int { return len(h.texts) }

// Map returns the headers in a new map, or nil if there are none.
func (h Headers) Map() map[string]string {
	if h.count == 0 {
		return nil
	}
	m := make(map[string]string, h.count)
	for rest := h.texts; rest != ""; {
		var key, value string
		key, rest = cutText(rest)
		value, rest = cutText(rest)
		m[key] = value
	}
	return m
}

// cutText splits off the text that s is known to begin with.
func cutText(s string) (text, rest string) {
	length, size := binary.Uvarint([]byte(s[:min(len(s), binary.MaxVarintLen32)]))
	return s[size:][:length], s[size:][length:]
}
