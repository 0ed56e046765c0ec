// Makes the Go SDK's calls for the scenarios. driver.rs describes the commands.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	rocketmq "github.com/apache/rocketmq-clients/golang/v5"
	"github.com/apache/rocketmq-clients/golang/v5/credentials"
	protocol "github.com/apache/rocketmq-clients/golang/v5/protocol/v2"
)

type object = map[string]any

// The arguments of all commands.
type terms struct {
	Endpoint, User, Secret, Namespace    string
	Topic, Body, Tag, Group, Transaction string
	Expression, ID, Handle               string
	Topics, Keys                         []string
	Properties                           map[string]string
	Priority                             *int32
	Count, Attempt                       int32
	SQL                                  bool
	DueMs                                int64         `json:"due_ms"`
	WaitS                                time.Duration `json:"wait_s"`
	InvisibleS                           time.Duration `json:"invisible_s"`
}

type delivery struct {
	id      string
	attempt int32
}

var (
	ctx      = context.Background()
	heard    = make(chan object, 1000)
	held     = map[delivery]*rocketmq.MessageView{}
	asked    sync.Map
	config   rocketmq.Config
	producer rocketmq.Producer
	simple   rocketmq.SimpleConsumer
)

func millis(moment *time.Time) int64 {
	if moment == nil {
		return 0
	}
	return moment.UnixMilli()
}

func show(message *rocketmq.MessageView) object {
	return object{
		"id":         message.GetMessageId(),
		"topic":      message.GetTopic(),
		"body":       string(message.GetBody()),
		"tag":        message.GetTag(),
		"keys":       message.GetKeys(),
		"properties": message.GetProperties(),
		"group":      message.GetMessageGroup(),
		"due_ms":     millis(message.GetDeliveryTimestamp()),
		"born_ms":    millis(message.GetBornTimestamp()),
		"born_host":  message.GetBornHost(),
		"attempt":    message.GetDeliveryAttempt(),
		"seen_ms":    time.Now().UnixMilli(),
	}
}

func check(message *rocketmq.MessageView) rocketmq.TransactionResolution {
	heard <- show(message)
	if _, again := asked.LoadOrStore(message.GetMessageId(), true); !again {
		return rocketmq.UNKNOWN
	}
	if bytes.HasPrefix(message.GetBody(), []byte("commit")) {
		return rocketmq.COMMIT
	}
	return rocketmq.ROLLBACK
}

func consume(message *rocketmq.MessageView) rocketmq.ConsumerResult {
	heard <- show(message)
	if bytes.HasPrefix(message.GetBody(), []byte("hang")) {
		select {}
	}
	if bytes.HasPrefix(message.GetBody(), []byte("fail")) {
		return rocketmq.FAILURE
	}
	return rocketmq.SUCCESS
}

func (t terms) config() *rocketmq.Config {
	own := config
	own.ConsumerGroup = t.Group
	return &own
}

func (t terms) subscriptions() map[string]*rocketmq.FilterExpression {
	kind := rocketmq.TAG
	if t.SQL {
		kind = rocketmq.SQL92
	}
	filters := map[string]*rocketmq.FilterExpression{}
	for _, topic := range t.Topics {
		filters[topic] = rocketmq.NewFilterExpressionWithType(t.Expression, kind)
	}
	return filters
}

func (t terms) message() *rocketmq.Message {
	message := &rocketmq.Message{Topic: t.Topic, Body: []byte(t.Body)}
	message.SetKeys(t.Keys...)
	for name, value := range t.Properties {
		message.AddProperty(name, value)
	}
	if t.Tag != "" {
		message.SetTag(t.Tag)
	}
	if t.Group != "" {
		message.SetMessageGroup(t.Group)
	}
	if t.DueMs != 0 {
		message.SetDelayTimestamp(time.UnixMilli(t.DueMs))
	}
	if t.Priority != nil {
		if err := message.SetPriority(*t.Priority); err != nil {
			panic(err)
		}
	}
	return message
}

func send(t terms) (answer any, err error) {
	var receipts []*rocketmq.SendReceipt
	transaction := producer.BeginTransaction()
	if t.Transaction == "" {
		receipts, err = producer.Send(ctx, t.message())
	} else {
		receipts, err = producer.SendWithTransaction(ctx, t.message(), transaction)
	}
	if err != nil {
		return nil, err
	}
	switch t.Transaction {
	case "commit":
		err = transaction.Commit()
	case "rollback":
		err = transaction.RollBack()
	}
	return object{"id": receipts[0].MessageID, "handle": receipts[0].RecallHandle}, err
}

func receive(t terms) (any, error) {
	shown := []object{}
	messages, err := simple.Receive(ctx, t.Count, t.InvisibleS*time.Second)
	var status *rocketmq.ErrRpcStatus
	if errors.As(err, &status) && status.Code == int32(protocol.Code_MESSAGE_NOT_FOUND) {
		return shown, nil
	}
	for _, message := range messages {
		held[delivery{message.GetMessageId(), message.GetDeliveryAttempt()}] = message
		shown = append(shown, show(message))
	}
	return shown, err
}

func start(client interface{ Start() error }, err error) (any, error) {
	if err != nil {
		return nil, err
	}
	return nil, client.Start()
}

func perform(command string, t terms) (answer any, err error) {
	switch command {
	case "configure":
		keys := &credentials.SessionCredentials{AccessKey: t.User, AccessSecret: t.Secret}
		config = rocketmq.Config{Endpoint: t.Endpoint, NameSpace: t.Namespace, Credentials: keys}
		return nil, nil
	case "start_producer":
		producer, err = rocketmq.NewProducer(t.config(), rocketmq.WithTopics(t.Topics...),
			rocketmq.WithTransactionChecker(&rocketmq.TransactionChecker{Check: check}))
		return start(producer, err)
	case "send":
		return send(t)
	case "recall":
		return producer.Recall(ctx, t.Topic, t.Handle)
	case "start_simple":
		simple, err = rocketmq.NewSimpleConsumer(t.config(),
			rocketmq.WithSimpleSubscriptionExpressions(t.subscriptions()),
			rocketmq.WithSimpleAwaitDuration(t.WaitS*time.Second))
		return start(simple, err)
	case "receive":
		return receive(t)
	case "ack":
		return nil, simple.Ack(ctx, held[delivery{t.ID, t.Attempt}])
	case "hide":
		message := held[delivery{t.ID, t.Attempt}]
		return nil, simple.ChangeInvisibleDuration(message, t.InvisibleS*time.Second)
	case "start_push":
		return start(rocketmq.NewPushConsumer(t.config(),
			rocketmq.WithPushSubscriptionExpressions(t.subscriptions()),
			rocketmq.WithPushMessageListener(&rocketmq.FuncMessageListener{Consume: consume})))
	case "next":
		return <-heard, nil
	}
	panic(command)
}

func main() {
	input, output := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for input.More() {
		var command string
		var t terms
		if err := input.Decode(&[]any{&command, &t}); err != nil {
			panic(err)
		}
		value, err := perform(command, t)
		answer := object{"Ok": value}
		if err != nil {
			answer = object{"Err": fmt.Sprint(err)}
		}
		if err := output.Encode(answer); err != nil {
			panic(err)
		}
	}
}
