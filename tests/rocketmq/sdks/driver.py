"""Makes the Python SDK's calls for the scenarios. driver.rs describes the commands."""

import json
import queue
import sys
import threading
import time

import rocketmq
from rocketmq import ConsumeResult, TransactionResolution
from rocketmq.grpc_protocol import FilterType

heard = queue.Queue()


def show(message):
    return {
        "id": message.message_id,
        "topic": message.topic,
        "body": message.body.decode(),
        "tag": message.tag,
        "keys": sorted(message.keys),
        "properties": message.properties,
        "group": message.message_group,
        "due_ms": message.delivery_timestamp,
        "born_ms": message.born_timestamp,
        "born_host": message.born_host,
        "attempt": message.delivery_attempt,
        "seen_ms": time.time_ns() // 1_000_000,
    }


class Checker(rocketmq.TransactionChecker):
    def __init__(self):
        self.asked = set()

    def check(self, message):
        heard.put(show(message))
        if message.message_id not in self.asked:
            self.asked.add(message.message_id)
            return TransactionResolution.TRANSACTION_RESOLUTION_UNSPECIFIED
        if message.body.startswith(b"commit"):
            return TransactionResolution.COMMIT
        return TransactionResolution.ROLLBACK


class Listener(rocketmq.MessageListener):
    def consume(self, message):
        heard.put(show(message))
        if message.body.startswith(b"hang"):
            threading.Event().wait()
        return ConsumeResult.FAILURE if message.body.startswith(b"fail") else ConsumeResult.SUCCESS


def subscriptions(topics, expression, sql):
    kind = FilterType.SQL if sql else FilterType.TAG
    return {topic: rocketmq.FilterExpression(expression, kind) for topic in topics}


class Driver:
    def configure(self, endpoint, user="", secret="", namespace=""):
        credentials = rocketmq.Credentials(user, secret)
        self.configuration = rocketmq.ClientConfiguration(endpoint, credentials, namespace)
        self.held = {}

    def start_producer(self, topics):
        self.producer = rocketmq.Producer(self.configuration, topics, Checker())
        self.producer.startup()

    def send(self, topic, body, transaction=None, **fields):
        message = rocketmq.Message()
        message.topic, message.body = topic, body.encode()
        for name, own in [("tag", "tag"), ("group", "message_group"), ("priority", "priority")]:
            if name in fields:
                setattr(message, own, fields[name])
        if "due_ms" in fields:
            message.delivery_timestamp = fields["due_ms"] // 1000
        for key in fields.get("keys", []):
            message.keys = key
        for name, value in fields.get("properties", {}).items():
            message.add_property(name, value)
        begun = transaction and self.producer.begin_transaction()
        receipt = self.producer.send(message, begun)
        if transaction in ("commit", "rollback"):
            getattr(begun, transaction)()
        return {"id": receipt.message_id, "handle": receipt.recall_handle}

    def recall(self, topic, handle):
        return self.producer.recall_message(topic, handle)

    def start_simple(self, group, topics, expression, wait_s, sql=False):
        wanted = subscriptions(topics, expression, sql)
        self.simple = rocketmq.SimpleConsumer(self.configuration, group, wanted, wait_s)
        self.simple.startup()

    def receive(self, count, invisible_s):
        messages = self.simple.receive(count, invisible_s)
        self.held |= {(each.message_id, each.delivery_attempt): each for each in messages}
        return [show(each) for each in messages]

    def ack(self, id, attempt):
        self.simple.ack(self.held[id, attempt])

    def hide(self, id, attempt, invisible_s):
        self.simple.change_invisible_duration(self.held[id, attempt], invisible_s)

    def start_push(self, group, topics, expression, sql=False):
        wanted = subscriptions(topics, expression, sql)
        rocketmq.PushConsumer(self.configuration, group, Listener(), wanted).startup()

    def next(self):
        return heard.get()


driver = Driver()
for line in sys.stdin:
    command, arguments = json.loads(line)
    try:
        answer = {"Ok": getattr(driver, command)(**arguments)}
    except Exception as error:  # noqa: BLE001
        answer = {"Err": f"{type(error).__name__}: {error}"}
    print(json.dumps(answer), flush=True)
