package harness

import (
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"

	"github.com/cespare/xxhash/v2"

	"github.com/payq/payq"
	"github.com/payq/payq/internal/history"
)

// A poison payment is known by its id, to consumers and to whoever reads a history.
const (
	healthyPrefix = "pay-"
	poisonPrefix  = "poison-"
)

// payment returns the run's nth payment. It depends on nothing but n and the
// Config, so any producer can repeat it.
func (c *Config) payment(n int64) payq.Payment {
	random := rand.New(rand.NewPCG(c.Seed, xxhash.Sum64String(strconv.FormatInt(n, 10))))
	prefix := healthyPrefix
	if random.Float64() < c.PoisonRate {
		prefix = poisonPrefix
	}
	p := payq.Payment{ID: prefix + strconv.FormatInt(n, 10), Amount: 1 + random.Int64N(1_000_000), Currency: "EUR"}
	p.Body = strings.Repeat(p.ID, c.BodySize/len(p.ID)+1)[:c.BodySize]
	if random.Float64() < c.GroupRate {
		p.Group = c.drawGroup(random)
	}
	if random.Float64() < c.PriorityRate {
		p.Priority = [...]payq.Priority{payq.PriorityLow, payq.PriorityHigh}[random.IntN(2)]
	}
	if random.Float64() < c.DelayRate {
		p.Delay = upTo(random, c.Delay)
	}
	if random.IntN(8) == 0 {
		p.Headers = map[string]string{"trace": p.ID}
	}
	return p
}

func (c *Config) drawGroup(random *rand.Rand) string {
	if c.Groups == 0 {
		return ""
	}
	return "group-" + strconv.Itoa(random.IntN(c.Groups))
}

func contentOf(p payq.Payment) history.Content {
	digest := uint64(p.Delay)
	mix := func(s string) { digest = digest*31 + xxhash.Sum64String(s) }
	mix(p.Currency)
	mix(p.Body)
	if len(p.Headers) > 0 {
		for _, name := range slices.Sorted(maps.Keys(p.Headers)) {
			mix(name)
			mix(p.Headers[name])
		}
	}
	return history.Content{Amount: p.Amount, Group: p.Group, Digest: digest}
}
