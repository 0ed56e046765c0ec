package scenarios

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	rocketmq "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

var orderly = consumer.WithConsumerOrder(true)

func TestMembersShareTheQueuesAndOneTakesOverFromTheOther(t *testing.T) {
	r := newRig(t, "shared", 4)
	client := r.producer()
	first, second := r.consume(r.topic, everything, accept), r.consume(r.topic, everything, accept)
	var sent []string
	sendOne := func() {
		sent = append(sent, fmt.Sprint(len(sent)))
		r.send(client, r.message(sent[len(sent)-1]))
	}
	r.await("work for both", func() bool {
		sendOne()
		return len(first.all()) > 4 && len(second.all()) > 4
	})
	r.must(first.Shutdown())
	for range 8 {
		sendOne()
	}
	// A handover may repeat messages.
	r.await("every message", func() bool {
		got := sorted(bodies(append(first.all(), second.all()...)))
		return slices.Equal(sorted(sent), slices.Compact(got))
	})
}

func TestAnOrderlyConsumerKeepsEachKeyInOrderThroughAFailure(t *testing.T) {
	r := newRig(t, "orderly", 4)
	client := r.producer(producer.WithQueueSelector(producer.NewHashQueueSelector()))
	wanted, found := map[string][]string{}, map[string][]string{}
	for number, text := range numbered(200) {
		key := fmt.Sprint("key-", number%10)
		r.send(client, r.message(text).WithShardingKey(key))
		if wanted[key] = append(wanted[key], text); text == "077" {
			wanted[key] = append(wanted[key], text)
		}
	}
	box := r.consume(r.topic, everything, func(got *primitive.MessageExt) consumer.ConsumeResult {
		if string(got.Body) == "077" && got.ReconsumeTimes == 0 {
			return consumer.SuspendCurrentQueueAMoment
		}
		return consumer.ConsumeSuccess
	}, orderly)
	for _, got := range r.take(box, 201) {
		found[got.GetShardingKey()] = append(found[got.GetShardingKey()], string(got.Body))
	}
	r.expect("each key's bodies", wanted, found)
}

func TestEveryBroadcastMemberGetsEveryMessage(t *testing.T) {
	r := newRig(t, "broadcast", 2)
	client := r.producer()
	options := []consumer.Option{consumer.WithConsumerModel(consumer.BroadCasting),
		consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset)}
	first := r.consume(r.topic, everything, accept, options...)
	second := r.consume(r.topic, everything, accept, options...)
	for _, text := range numbered(20) {
		r.send(client, r.message(text))
	}
	r.expect("the first's", numbered(20), sorted(bodies(r.take(first, 20))))
	r.expect("the second's", numbered(20), sorted(bodies(r.take(second, 20))))
}

func TestFiltersPassOnlyWhatMatches(t *testing.T) {
	r := newRig(t, "filters", 1)
	client := r.producer()
	for number, text := range numbered(9) {
		message := r.message(text).WithTag([]string{"made", "已付", "sent"}[number%3])
		message.WithProperty("amount", fmt.Sprint(number))
		r.send(client, message)
	}
	tags := r.consume(r.topic, consumer.MessageSelector{Type: consumer.TAG, Expression: "已付 || sent"},
		accept, orderly, consumer.WithGroupName("by-tag"))
	sql := r.consume(r.topic,
		consumer.MessageSelector{Type: consumer.SQL92, Expression: "amount > 3 AND TAGS <> 'made'"},
		accept, orderly, consumer.WithGroupName("by-sql"))
	r.expect("by tag", []string{"001", "002", "004", "005", "007", "008"}, bodies(r.take(tags, 6)))
	r.expect("by SQL", []string{"004", "005", "007", "008"}, bodies(r.take(sql, 4)))
}

func TestAFailingMessageIsRetriedAndThenADeadLetter(t *testing.T) {
	r := newRig(t, "retries", 1)
	result := r.send(r.producer(), r.message("poison").WithTag("paid"))
	refuse := func(*primitive.MessageExt) consumer.ConsumeResult { return consumer.ConsumeRetryLater }
	box := r.consume(r.topic, everything, refuse, consumer.WithMaxReconsumeTimes(2))
	for attempt, got := range r.take(box, 3) {
		r.expect("attempt", []any{int32(attempt), result.MsgID, "paid"},
			[]any{got.retries, got.MsgId, got.GetTags()})
	}
	r.expectDeadLetter("poison")
	r.expect("attempts", 3, len(box.all()))
}

func TestAnOrderlyConsumerMovesOnOnceAMessageIsADeadLetter(t *testing.T) {
	r := newRig(t, "orderly-retries", 1)
	r.send(r.producer(), r.message("poison"), r.message("next"))
	box := r.consume(r.topic, everything, func(got *primitive.MessageExt) consumer.ConsumeResult {
		if string(got.Body) == "poison" {
			return consumer.SuspendCurrentQueueAMoment
		}
		return consumer.ConsumeSuccess
	}, orderly, consumer.WithMaxReconsumeTimes(1))
	r.await("the next message", func() bool { return slices.Contains(bodies(box.all()), "next") })
	r.expectDeadLetter("poison")
}

func (r *rig) expectDeadLetter(body string) {
	topic := "%DLQ%" + r.topic
	r.await(topic, func() bool {
		topics, err := r.admin.FetchAllTopicList(background)
		r.must(err)
		return slices.Contains(topics.TopicList, topic)
	})
	got := r.take(r.consume(topic, everything, accept, consumer.WithGroupName(r.topic+"-dead")), 1)[0]
	r.expect("the dead letter", []string{body, r.topic},
		[]string{string(got.Body), got.GetProperty(primitive.PropertyRetryTopic)})
}

func (r *rig) pullConsumer() rocketmq.PullConsumer {
	client, err := rocketmq.NewPullConsumer(r.consumerOptions()...)
	r.must(err)
	r.must(client.Subscribe(r.topic, everything))
	r.must(client.Start())
	return client
}

// poll acks at least this many messages, and returns their bodies.
func (r *rig) poll(client rocketmq.PullConsumer, count int) (texts []string) {
	r.await(fmt.Sprint(count, " polled messages"), func() bool {
		request, err := client.Poll(background, time.Second)
		if !errors.Is(err, consumer.ErrNoNewMsg) {
			r.must(err)
			for _, got := range request.GetMsgList() {
				texts = append(texts, string(got.Body))
			}
			client.ACK(background, request, consumer.ConsumeSuccess)
		}
		return len(texts) >= count
	})
	return texts
}

func TestAPullConsumerPollsPullsByOffsetAndLeavesItsProgressToTheNext(t *testing.T) {
	r := newRig(t, "pulls", 1)
	client := r.producer()
	var queue *primitive.MessageQueue
	for _, text := range numbered(10) {
		queue = r.send(client, r.message(text)).MessageQueue
	}
	first := r.pullConsumer()
	r.expect("polled", numbered(10), r.poll(first, 10))

	result, err := first.PullFrom(background, queue, 4, 3)
	r.must(err)
	pulled := result.GetMessageExts()
	r.expect("pulled by offset", []any{primitive.PullFound, 3, int64(7), int64(10)},
		[]any{result.Status, len(pulled), result.NextBeginOffset, result.MaxOffset})
	r.expect("the first pulled", "004", string(pulled[0].Body))

	r.must(first.PersistOffset(background, r.topic))
	r.must(first.Shutdown())
	r.send(client, r.message("later"))
	r.expect("the next member's", []string{"later"}, r.poll(r.pullConsumer(), 1))
}
