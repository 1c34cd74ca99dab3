package main

import (
	"context"
	cryptorand "crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"
)

// providerKeyLifetime is how long the provider remembers an idempotency key.
const providerKeyLifetime = 24 * time.Hour

var (
	errDown       = errors.New("provider: down for maintenance")
	errOverloaded = errors.New("provider: overloaded")
	errNoAnswer   = errors.New("provider: no answer")
	errNoCharge   = errors.New("provider: no such charge")
)

// charge is the provider's record of one authorisation.
type charge struct {
	ID, Key  string
	Amount   int64
	Decline  string // empty if the card was authorised
	Created  time.Time
	Captured bool
}

// provider stands in for a payment provider. Like a real one, it is slow, fails both
// before and after acting, forgets idempotency keys, and keeps its records when this
// process is killed.
type provider struct {
	latency   time.Duration
	flakiness float64
	downUntil time.Time

	mu      sync.Mutex
	random  *rand.Rand
	file    *os.File          // a line of JSON for each change to a charge
	charges map[string]charge // by id
	latest  map[string]string // the id of the latest charge, by idempotency key
}

func openProvider(opts options) (*provider, error) {
	file, err := os.OpenFile(filepath.Join(opts.dir, "provider.jsonl"), os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	p := &provider{
		latency: opts.latency, flakiness: opts.flakiness, downUntil: time.Now().Add(opts.outage),
		random: rand.New(rand.NewPCG(rand.Uint64(), rand.Uint64())),
		file:   file, charges: map[string]charge{}, latest: map[string]string{},
	}
	for lines := json.NewDecoder(file); lines.More(); {
		var c charge
		if err := lines.Decode(&c); err != nil {
			return nil, errors.Join(fmt.Errorf("read %s: %w", file.Name(), err), file.Close())
		}
		p.remember(c)
	}
	return p, nil
}

func (p *provider) close() error { return p.file.Close() }

// authorize reserves an amount on a card, or declines. While it remembers the key, it
// answers a repeat with the first charge.
func (p *provider) authorize(ctx context.Context, key, card string, amount int64, currency string) (charge, error) {
	return p.call(ctx, func() (charge, error) {
		if first, ok := p.charges[p.latest[key]]; ok && time.Since(first.Created) < providerKeyLifetime {
			return first, nil
		}
		c := charge{ID: "ch_" + cryptorand.Text(), Key: key, Amount: amount, Created: time.Now()}
		switch {
		case card == "tok_declined":
			c.Decline = "insufficient funds"
		case !strings.HasPrefix(card, "tok_"):
			c.Decline = "unknown card token"
		default:
			slog.Info("provider authorised a card", "key", key, "amount", amount, "currency", currency)
		}
		return c, p.store(c)
	})
}

// find searches the charges made since a time for one with this key. Unlike the key
// itself, charges are kept for ever.
func (p *provider) find(ctx context.Context, key string, since time.Time) (charge, error) {
	return p.call(ctx, func() (charge, error) {
		if c, ok := p.charges[p.latest[key]]; ok && c.Created.After(since) {
			return c, nil
		}
		return charge{}, errNoCharge
	})
}

// capture moves the money of an authorised charge. A repeat changes nothing, however late.
func (p *provider) capture(ctx context.Context, id string) error {
	_, err := p.call(ctx, func() (charge, error) {
		c, ok := p.charges[id]
		if !ok || c.Decline != "" {
			return c, errNoCharge
		}
		if c.Captured {
			return c, nil
		}
		c.Captured = true
		slog.Info("provider charged a card", "key", c.Key, "charge", id)
		return c, p.store(c)
	})
	return err
}

// call acts at once and answers slowly, so a caller that is killed misses the answer.
func (p *provider) call(ctx context.Context, act func() (charge, error)) (charge, error) {
	c, err := p.actUnreliably(act)
	select {
	case <-time.After(p.latency):
		return c, err
	case <-ctx.Done():
		return charge{}, ctx.Err()
	}
}

func (p *provider) actUnreliably(act func() (charge, error)) (charge, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	luck := p.random.Float64()
	switch {
	case time.Now().Before(p.downUntil):
		return charge{}, errDown
	case luck < p.flakiness/2:
		return charge{}, errOverloaded
	}
	c, err := act()
	if luck < p.flakiness {
		return charge{}, errNoAnswer
	}
	return c, err
}

func (p *provider) store(c charge) error {
	err := json.NewEncoder(p.file).Encode(c)
	if err == nil {
		p.remember(c)
	}
	return err
}

func (p *provider) remember(c charge) {
	if _, known := p.charges[c.ID]; !known {
		p.latest[c.Key] = c.ID
	}
	p.charges[c.ID] = c
}
