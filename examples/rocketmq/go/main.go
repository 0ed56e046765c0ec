// Sends one message and receives it: go run . [HOST:PORT]
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	rocketmq "github.com/apache/rocketmq-clients/golang/v5"
)

func main() {
	ctx := context.Background()
	config := &rocketmq.Config{Endpoint: "localhost:8081", ConsumerGroup: "billing"}
	if len(os.Args) > 1 {
		config.Endpoint = os.Args[1]
	}

	producer, err := rocketmq.NewProducer(config, rocketmq.WithTopics("orders"))
	check(err)
	check(producer.Start())
	defer producer.GracefulStop()
	_, err = producer.Send(ctx, &rocketmq.Message{Topic: "orders", Body: []byte("order 7 paid")})
	check(err)

	topics := map[string]*rocketmq.FilterExpression{"orders": rocketmq.SUB_ALL}
	consumer, err := rocketmq.NewSimpleConsumer(config,
		rocketmq.WithSimpleSubscriptionExpressions(topics),
		rocketmq.WithSimpleAwaitDuration(20*time.Second))
	check(err)
	check(consumer.Start())
	defer consumer.GracefulStop()
	messages, err := consumer.Receive(ctx, 16, 30*time.Second)
	check(err)
	for _, message := range messages {
		fmt.Println(string(message.GetBody()))
		check(consumer.Ack(ctx, message))
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
