"""Sends one message and receives it: python first.py [HOST:PORT]"""

import sys

from rocketmq import (
    ClientConfiguration,
    Credentials,
    FilterExpression,
    Message,
    Producer,
    SimpleConsumer,
)

endpoint: str = sys.argv[1] if len(sys.argv) > 1 else "localhost:8081"
configuration = ClientConfiguration(endpoint, Credentials())

producer = Producer(configuration, ["orders"])
producer.startup()
order = Message()
order.topic = "orders"
order.body = b"order 7 paid"
producer.send(order)
producer.shutdown()

consumer = SimpleConsumer(configuration, "billing", {"orders": FilterExpression("*")})
consumer.startup()
for message in consumer.receive(max_message_num=16, invisible_duration=30):
    print(message.body.decode())
    consumer.ack(message)
consumer.shutdown()
