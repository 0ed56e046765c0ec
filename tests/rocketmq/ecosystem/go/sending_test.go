package scenarios

import (
	"context"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	rocketmq "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/admin"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
)

func TestASendCreatesItsTopicAndArrivesWithEveryField(t *testing.T) {
	r := newRig(t, "fields", 0)
	body := strings.Repeat("long enough to be compressed ", 400)
	message := r.message(body).WithTag("已付").WithKeys([]string{"order-7", "shop"})
	message.WithShardingKey("customer-12").WithProperty("region", "华东")
	message.Flag = -42
	result := r.send(r.producer(), message)

	got := r.take(r.consume(r.topic, everything, accept), 1)[0]
	r.expect("body", body, string(got.Body))
	r.expect("fields", []any{"已付", []string{"order-7", "shop"}, "customer-12", "华东", int32(-42)},
		[]any{got.GetTags(), strings.Fields(got.GetKeys()), got.GetShardingKey(),
			got.GetProperty("region"), got.Flag})
	r.expect("ids and place",
		[]any{result.MsgID, result.OffsetMsgID, result.MessageQueue.QueueId, int64(0), nameServer},
		[]any{got.MsgId, got.OffsetMsgId, got.Queue.QueueId, got.QueueOffset, got.StoreHost})
}

func TestAsynchronousAndOneWaySendsArrive(t *testing.T) {
	r := newRig(t, "modes", 4)
	client, box, texts := r.producer(), r.consume(r.topic, everything, accept), numbered(40)
	outcomes := make(chan error, 20)
	for _, text := range texts[:20] {
		done := func(_ context.Context, _ *primitive.SendResult, err error) { outcomes <- err }
		r.must(client.SendAsync(background, done, r.message(text)))
	}
	for _, text := range texts[20:] {
		r.must(client.SendOneWay(background, r.message(text)))
		r.must(<-outcomes)
	}
	r.expect("bodies", texts, sorted(bodies(r.take(box, 40))))
}

func TestABatchTakesConsecutiveOffsetsAndEachMessageGetsAnId(t *testing.T) {
	r := newRig(t, "batch", 4)
	var batch []*primitive.Message
	for _, text := range numbered(10) {
		batch = append(batch, r.message(text).WithTag("tag-"+text))
	}
	result := r.send(r.producer(), batch...)
	offsetIds, ids := strings.Split(result.OffsetMsgID, ","), map[string]bool{}
	for _, got := range r.take(r.consume(r.topic, everything, accept), 10) {
		text := numbered(10)[got.QueueOffset]
		r.expect("message", []any{text, "tag-" + text, offsetIds[got.QueueOffset]},
			[]any{string(got.Body), got.GetTags(), got.OffsetMsgId})
		ids[got.MsgId] = true
	}
	r.expect("distinct ids", 10, len(ids))
}

func TestADelayedMessageIsNeverEarly(t *testing.T) {
	r := newRig(t, "delay", 1)
	client, box := r.producer(), r.consume(r.topic, everything, accept)
	r.send(client, r.message("at once"))
	r.take(box, 1)
	began, timer := time.Now().Truncate(time.Millisecond), r.message("timer")
	timer.WithProperty("TIMER_DELAY_MS", "1500")
	r.send(client, r.message("level").WithDelayTimeLevel(2))
	r.send(client, timer)
	delays := map[string]time.Duration{"timer": 1500 * time.Millisecond, "level": 3 * time.Second}
	arrivals := r.take(box, 3)[1:]
	r.expect("bodies", []string{"level", "timer"}, sorted(bodies(arrivals)))
	for _, got := range arrivals {
		r.expect(string(got.Body)+" waited", true, got.at.Sub(began) >= delays[string(got.Body)])
	}
}

// A teller decides as a message's body says: first by its first word, then by its last.
type teller struct{ checked sync.Map }

var decisions = map[string]primitive.LocalTransactionState{
	"commit":   primitive.CommitMessageState,
	"rollback": primitive.RollbackMessageState,
	"unknown":  primitive.UnknowState,
}

func (*teller) ExecuteLocalTransaction(half *primitive.Message) primitive.LocalTransactionState {
	return decisions[strings.Fields(string(half.Body))[0]]
}

func (own *teller) CheckLocalTransaction(half *primitive.MessageExt) primitive.LocalTransactionState {
	own.checked.Store(string(half.Body), true)
	words := strings.Fields(string(half.Body))
	return decisions[words[len(words)-1]]
}

func TestOnlyCommittedTransactionsArriveAndOpenOnesAreChecked(t *testing.T) {
	r := newRig(t, "transactions", 1)
	listener := &teller{}
	client, err := rocketmq.NewTransactionProducer(listener, r.producerOptions()...)
	r.must(err)
	r.must(client.Start())
	box := r.consume(r.topic, everything, accept, consumer.WithConsumerOrder(true))
	for _, text := range []string{"rollback", "commit", "unknown rollback", "unknown commit"} {
		_, err := client.SendMessageInTransaction(background, r.message(text))
		r.must(err)
	}
	r.await("the check", func() bool { _, ok := listener.checked.Load("unknown rollback"); return ok })
	r.take(box, 2)
	r.send(r.producer(), r.message("last"))
	r.expect("bodies", []string{"commit", "unknown commit", "last"}, bodies(r.take(box, 3)))
}

func TestARequestGetsItsReply(t *testing.T) {
	r := newRig(t, "requests", 1)
	responder := r.producer()
	r.consume(r.topic, everything, func(request *primitive.MessageExt) consumer.ConsumeResult {
		reply, err := consumer.CreateReplyMessage(request, nil)
		if err == nil {
			// The client's CreateReplyMessage drops the body that it is given.
			reply.Body = append([]byte("re: "), request.Body...)
			_, err = responder.SendSync(background, reply)
		}
		if err != nil {
			r.Log("the responder: ", err)
		}
		return consumer.ConsumeSuccess
	})
	requester := r.producer()
	reply, err := requester.Request(background, deadline, r.message("one"))
	r.must(err)
	r.expect("reply", "re: one", string(reply.Body))

	replies := make(chan string, 2)
	done := func(_ context.Context, reply *primitive.Message, err error) {
		if err != nil {
			replies <- err.Error()
		} else {
			replies <- string(reply.Body)
		}
	}
	r.must(requester.RequestAsync(background, deadline, done, r.message("two")))
	r.await("the callback", func() bool { return len(replies) > 0 })
	r.expect("asynchronous reply", "re: two", <-replies)
}

func TestAdminCreatesListsAndDeletes(t *testing.T) {
	r := newRig(t, "managed", 3)
	listed := func() bool {
		topics, err := r.admin.FetchAllTopicList(background)
		r.must(err)
		return slices.Contains(topics.TopicList, r.topic)
	}
	r.expect("listed", true, listed())
	queues, err := r.admin.FetchPublishMessageQueues(background, r.topic)
	r.must(err)
	r.expect("queues", 3, len(queues))

	box := r.consume(r.topic, everything, accept)
	r.await("the group", func() bool {
		groups, err := r.admin.GetAllSubscriptionGroup(background, nameServer, deadline)
		r.must(err)
		return groups.SubscriptionGroupTable[r.topic].ConsumeEnable
	})
	r.must(box.Shutdown())

	r.must(r.admin.DeleteTopic(background, admin.WithTopicDelete(r.topic),
		admin.WithBrokerAddrDelete(nameServer), admin.WithNameSrvAddr([]string{nameServer})))
	r.expect("listed once deleted", false, listed())
}
