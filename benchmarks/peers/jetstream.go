package peers

import (
	"context"
	"encoding/json"
	"fmt"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/payq/payq/benchmarks/internal/load"
)

const subject = "payments"

var bodyBytes = []byte(load.Body)

// jetStream is a work-queue stream on an embedded NATS server, reached without a socket.
type jetStream struct {
	server   *server.Server
	js       jetstream.JetStream
	consumer jetstream.Consumer
	onFile   bool
	// messages prefetches, which the client's README advises over Fetch. It starts at the first take.
	messages func() (jetstream.MessagesContext, error)
}

func openJetStream(tb testing.TB, dir string, storage jetstream.StorageType, lease time.Duration) *jetStream {
	ctx, q := context.Background(), &jetStream{onFile: storage == jetstream.FileStorage}
	var err error
	q.server, err = server.NewServer(&server.Options{
		JetStream: true, StoreDir: dir, SyncAlways: q.onFile, DontListen: true, NoLog: true, NoSigs: true,
	})
	require.NoError(tb, err)
	q.server.Start()
	require.True(tb, q.server.ReadyForConnections(time.Minute), "the NATS server didn't start")
	conn, err := nats.Connect("", nats.InProcessServer(q.server), nats.NoReconnect())
	require.NoError(tb, err)
	q.js, err = jetstream.New(conn, jetstream.WithDefaultTimeout(load.Timeout))
	require.NoError(tb, err)

	stream, err := q.js.CreateOrUpdateStream(ctx, jetstream.StreamConfig{
		Name: subject, Subjects: []string{subject}, Retention: jetstream.WorkQueuePolicy,
		Storage: storage, AllowAtomicPublish: q.onFile,
	})
	require.NoError(tb, err)
	q.consumer, err = stream.CreateOrUpdateConsumer(ctx, jetstream.ConsumerConfig{
		Durable: "workers", AckPolicy: jetstream.AckExplicitPolicy, AckWait: lease, MaxAckPending: -1,
	})
	require.NoError(tb, err)
	q.messages = sync.OnceValues(func() (jetstream.MessagesContext, error) { return q.consumer.Messages() })
	return q
}

func natsMessage(id string) *nats.Msg {
	return &nats.Msg{Subject: subject, Data: bodyBytes, Header: nats.Header{jetstream.MsgIDHeader: {id}}}
}

func (q *jetStream) send(ids load.IDs) error {
	switch {
	case ids.Len() == 1:
		_, err := q.js.PublishMsg(context.Background(), natsMessage(ids.At(0)))
		return err
	case q.onFile:
		return q.sendAtomically(ids)
	}
	return q.sendAsync(ids)
}

func (q *jetStream) sendAsync(ids load.IDs) (err error) {
	acks := make([]jetstream.PubAckFuture, ids.Len())
	for i := range acks {
		if acks[i], err = q.js.PublishMsgAsync(natsMessage(ids.At(i))); err != nil {
			return err
		}
	}
	for _, ack := range acks {
		select {
		case <-ack.Ok():
		case err := <-ack.Err():
			return err
		}
	}
	return nil
}

// sendAtomically uses an atomic batch, for which the server syncs once, and not
// once a message. The last message commits it, and gets the only answer.
func (q *jetStream) sendAtomically(ids load.IDs) error {
	member := func(i int) *nats.Msg {
		m := natsMessage(ids.At(i))
		m.Header.Set(server.JSBatchId, ids.At(0))
		m.Header.Set(server.JSBatchSeq, strconv.Itoa(i+1))
		return m
	}
	for i := range ids.Len() - 1 {
		if err := q.js.Conn().PublishMsg(member(i)); err != nil {
			return err
		}
	}
	commit := member(ids.Len() - 1)
	commit.Header.Set(server.JSBatchCommit, "1")
	reply, err := q.js.Conn().RequestMsg(commit, load.Timeout)
	if err != nil {
		return err
	}
	var ack struct{ Count int }
	if err := json.Unmarshal(reply.Data, &ack); err != nil || ack.Count != ids.Len() {
		return fmt.Errorf("the batch was refused: %s", reply.Data)
	}
	return nil
}

// take waits only for the last ack's confirmation: the server handles one connection's acks in order.
func (q *jetStream) take(n int) (sum load.Checksum, err error) {
	messages, err := q.messages()
	if err != nil {
		return 0, err
	}
	for ; n > 0; n-- {
		m, err := messages.Next()
		if err != nil {
			return 0, err
		}
		sum += load.ChecksumOf(m.Headers().Get(jetstream.MsgIDHeader))
		if n > 1 {
			err = m.Ack()
		} else {
			err = m.DoubleAck(context.Background())
		}
		if err != nil {
			return 0, err
		}
	}
	return sum, nil
}

func (q *jetStream) Close() error {
	q.js.Conn().Close() // ends the prefetching too
	q.server.Shutdown()
	q.server.WaitForShutdown()
	return nil
}
