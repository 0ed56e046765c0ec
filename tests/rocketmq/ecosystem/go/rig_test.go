// Package scenarios runs RocketMQ's Go client against the broker at NAMESRV_ADDR, which needs the
// delay levels 1s,3s,1s,2s,4s and prompt transaction checks. benches/ecosystem.py starts one.
package scenarios

import (
	"context"
	"fmt"
	"log"
	"os"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	rocketmq "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/admin"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
	"github.com/apache/rocketmq-client-go/v2/rlog"
)

// Longer than a heartbeat and a rebalance. Only a failing test waits this long.
const deadline = 70 * time.Second

var (
	nameServer = os.Getenv("NAMESRV_ADDR")
	background = context.Background()
	everything = consumer.MessageSelector{}
	instances  atomic.Int32
)

func TestMain(m *testing.M) {
	// Without an address, the client would ask a host on the internet for one.
	if nameServer == "" {
		log.Fatal("set NAMESRV_ADDR, or run benches/ecosystem.py go")
	}
	rlog.SetLogLevel("error")
	m.Run()
}

// A rig is one test's topic, which its groups are named after too.
type rig struct {
	*testing.T
	topic string
	admin admin.Admin
}

// newRig creates the topic, unless it is to have no queues: a Go consumer cannot start without it.
func newRig(t *testing.T, topic string, queues int) *rig {
	t.Parallel()
	tool, err := admin.NewAdmin(admin.WithResolver(resolver()))
	r := &rig{t, topic, tool}
	r.must(err)
	if queues > 0 {
		r.must(tool.CreateTopic(background, admin.WithTopicCreate(topic),
			admin.WithBrokerAddrCreate(nameServer),
			admin.WithReadQueueNums(queues), admin.WithWriteQueueNums(queues)))
	}
	return r
}

func resolver() primitive.NsResolver {
	return primitive.NewPassthroughResolver([]string{nameServer})
}

// instance gives each client its own id and connection, as if it were a process.
func instance() string {
	return fmt.Sprint("client-", instances.Add(1))
}

func (r *rig) producerOptions(more ...producer.Option) []producer.Option {
	return append([]producer.Option{producer.WithNsResolver(resolver()),
		producer.WithGroupName(r.topic), producer.WithInstanceName(instance()),
		producer.WithSendMsgTimeout(deadline)}, more...)
}

func (r *rig) consumerOptions(more ...consumer.Option) []consumer.Option {
	return append([]consumer.Option{consumer.WithNsResolver(resolver()),
		consumer.WithGroupName(r.topic), consumer.WithInstance(instance())}, more...)
}

func (r *rig) producer(options ...producer.Option) rocketmq.Producer {
	client, err := rocketmq.NewProducer(r.producerOptions(options...)...)
	r.must(err)
	r.must(client.Start())
	return client
}

func (r *rig) message(body string) *primitive.Message {
	return primitive.NewMessage(r.topic, []byte(body))
}

func (r *rig) send(client rocketmq.Producer, messages ...*primitive.Message) *primitive.SendResult {
	r.Helper()
	result, err := client.SendSync(background, messages...)
	r.must(err)
	r.expect("the send's status", primitive.SendOK, result.Status)
	return result
}

type arrival struct {
	*primitive.MessageExt
	// A copy, as an orderly consumer hands over one object again and again.
	retries int32
	at      time.Time
}

// An inbox holds what a push consumer was given, in order of arrival.
type inbox struct {
	rocketmq.PushConsumer
	lock     sync.Mutex
	arrivals []arrival
}

type handler func(*primitive.MessageExt) consumer.ConsumeResult

func accept(*primitive.MessageExt) consumer.ConsumeResult { return consumer.ConsumeSuccess }

func (r *rig) consume(topic string, selector consumer.MessageSelector, handle handler,
	options ...consumer.Option) *inbox {
	client, err := rocketmq.NewPushConsumer(r.consumerOptions(options...)...)
	r.must(err)
	box := &inbox{PushConsumer: client}
	r.must(client.Subscribe(topic, selector,
		func(ctx context.Context, batch ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
			if concurrent, ok := primitive.GetConcurrentlyCtx(ctx); ok {
				concurrent.DelayLevelWhenNextConsume = 1
			}
			box.lock.Lock()
			box.arrivals = append(box.arrivals, arrival{batch[0], batch[0].ReconsumeTimes, time.Now()})
			box.lock.Unlock()
			return handle(batch[0]), nil
		}))
	r.must(client.Start())
	return box
}

func (box *inbox) all() []arrival {
	box.lock.Lock()
	defer box.lock.Unlock()
	return slices.Clone(box.arrivals)
}

// take waits for at least this many messages, and returns all.
func (r *rig) take(box *inbox, count int) []arrival {
	r.Helper()
	r.await(fmt.Sprint(count, " messages"), func() bool { return len(box.all()) >= count })
	return box.all()
}

func (r *rig) await(what string, condition func() bool) {
	r.Helper()
	for end := time.Now().Add(deadline); !condition(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(end) {
			r.Fatal("gave up waiting for ", what)
		}
	}
}

func bodies(arrivals []arrival) (texts []string) {
	for _, each := range arrivals {
		texts = append(texts, string(each.Body))
	}
	return texts
}

func sorted(texts []string) []string {
	return slices.Sorted(slices.Values(texts))
}

func numbered(count int) (texts []string) {
	for number := range count {
		texts = append(texts, fmt.Sprintf("%03d", number))
	}
	return texts
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) expect(what string, wanted, found any) {
	r.Helper()
	if !reflect.DeepEqual(wanted, found) {
		r.Fatalf("%s: wanted %v, found %v", what, wanted, found)
	}
}
