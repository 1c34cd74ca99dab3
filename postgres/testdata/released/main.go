// This program is built against the first release by upgrade_test.go. It fills a queue,
// prints "working", and then submits and books payments until its input ends. It answers
// each line with its workers' longest stall. Last it prints how many it submitted and booked.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"
	"strconv"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/payq/payq"
	"github.com/payq/payq/postgres"
	"github.com/payq/payq/worker"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func payment(n int) payq.Payment {
	p := payq.Payment{ID: fmt.Sprintf("p-%09d", n), Amount: 1, Body: "a body", Headers: map[string]string{"n": strconv.Itoa(n)}}
	if n%4 == 0 {
		p.Group = fmt.Sprint("g", n/40)
	}
	return p
}

func main() {
	ctx := context.Background()
	pool := must(pgxpool.New(ctx, os.Args[1]))
	open := func() *postgres.Queue {
		check(postgres.Migrate(ctx, pool, ""))
		return must(postgres.New(ctx, pool, postgres.Config{}))
	}
	q := open()
	submitted := 0
	for backlog := must(strconv.Atoi(os.Args[2])); submitted < backlog; {
		batch := make([]payq.Payment, min(5000, backlog-submitted))
		for i := range batch {
			batch[i] = payment(submitted)
			submitted++
		}
		check(q.SubmitBatch(ctx, batch))
	}

	var (
		mu      sync.Mutex
		booked  int
		last    = time.Now()
		stall   time.Duration
		running sync.WaitGroup
	)
	book := q.Transactional(func(ctx context.Context, tx pgx.Tx, m payq.Message) error {
		_, err := tx.Exec(ctx, "INSERT INTO ledger (id, grp) VALUES ($1, $2)", m.ID, m.Group)
		return err
	})
	working, stop := context.WithCancel(ctx)
	running.Go(func() {
		check(worker.Run(working, q, func(ctx context.Context, m payq.Message) error {
			if err := book(ctx, m); err != worker.ErrSettled {
				log.Fatal(err)
			}
			mu.Lock()
			booked, last, stall = booked+1, time.Now(), max(stall, time.Since(last))
			mu.Unlock()
			time.Sleep(5 * time.Millisecond)
			return worker.ErrSettled
		}, worker.Config{Concurrency: 2}))
	})
	running.Go(func() {
		for ; working.Err() == nil; submitted++ {
			check(q.Submit(ctx, payment(submitted)))
			time.Sleep(5 * time.Millisecond)
		}
	})
	fmt.Println("working")
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		mu.Lock()
		fmt.Println(int64(stall))
		mu.Unlock()
	}
	stop()
	running.Wait()
	check(q.Close())

	q = open() // as after a restart
	must(q.Stats(ctx))
	for _, err := range q.List(ctx, payq.StateReady) {
		check(err)
		break
	}
	check(q.Close())
	fmt.Println(submitted, booked)
}
