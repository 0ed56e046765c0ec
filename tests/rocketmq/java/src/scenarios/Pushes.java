package scenarios;

import static scenarios.Messages.bodies;
import static scenarios.Messages.body;
import static scenarios.Messages.message;
import static scenarios.Messages.numbered;
import static scenarios.Messages.sorted;
import static scenarios.Waiting.await;

import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.MessageSelector;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.trace.TraceContext;
import org.apache.rocketmq.client.trace.TraceDataEncoder;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.TreeSet;

/** Push consumers. */
final class Pushes {
    static final Map<String, Scenario.Script> ALL =
            Map.of(
                    "push-concurrent", Pushes::concurrent,
                    "push-orderly", Pushes::orderly,
                    "push-clustering", Pushes::clustering,
                    "push-broadcast", Pushes::broadcast,
                    "push-before-topic", Pushes::beforeTopic,
                    "filter-tags", Pushes::tags,
                    "filter-sql", Pushes::sql,
                    "namespaces", Pushes::namespaces,
                    "trace", Pushes::trace);

    private Pushes() {}

    private static void concurrent(Scenario s) throws Exception {
        List<MessageQueue> queues = s.createTopic(4);
        s.send(queues, numbered(0, 100));
        Inbox inbox = new Inbox();
        DefaultMQPushConsumer consumer = s.pushConsumer(s.name, s.name);
        consumer.setConsumeMessageBatchMaxSize(8);
        consumer.registerMessageListener(inbox.concurrently());
        consumer.start();
        s.send(queues, numbered(100, 200));
        s.awaitCommitted(s.name, queues);
        s.expect("bodies", numbered(0, 200), sorted(inbox.texts()));
        consumer.shutdown();

        s.send(queues, numbered(200, 208));
        Inbox successor = s.listen();
        successor.awaitAll(numbered(200, 208));
        s.expect("bodies after a restart", numbered(200, 208), sorted(successor.texts()));
    }

    private static void orderly(Scenario s) throws Exception {
        s.send(s.createTopic(2), numbered(0, 100));
        Inbox inbox = new Inbox();
        DefaultMQPushConsumer consumer = s.pushConsumer(s.name, s.name);
        consumer.setSuspendCurrentQueueTimeMillis(10);
        consumer.registerMessageListener(
                (MessageListenerOrderly)
                        (messages, context) -> {
                            if (body(messages.get(0)).equals("0010")
                                    && messages.get(0).getReconsumeTimes() < 2) {
                                return ConsumeOrderlyStatus.SUSPEND_CURRENT_QUEUE_A_MOMENT;
                            }
                            return inbox.orderly().consumeMessage(messages, context);
                        });
        consumer.start();
        List<MessageExt> got = inbox.take(100);
        for (int queue : List.of(0, 1)) {
            s.expect(
                    "queue " + queue,
                    numbered(0, 100).stream()
                            .filter(n -> Integer.parseInt(n) % 2 == queue)
                            .toList(),
                    bodies(got.stream().filter(each -> each.getQueueId() == queue).toList()));
        }
    }

    private static void clustering(Scenario s) throws Exception {
        List<MessageQueue> queues = s.createTopic(4);
        DefaultMQPushConsumer first = s.pushConsumer(s.name, s.name);
        DefaultMQPushConsumer second = s.pushConsumer(s.name, s.name);
        Inbox firstInbox = s.listen(first);
        Inbox secondInbox = s.listen(second);
        await(
                "an even split",
                () ->
                        Scenario.assigned(first, s.name).equals(Set.of(0, 1))
                                && Scenario.assigned(second, s.name).equals(Set.of(2, 3)));
        s.send(queues, numbered(0, 4));
        s.awaitCommitted(s.name, queues);
        s.expect("first member", numbered(0, 2), sorted(firstInbox.texts()));
        s.expect("second member", numbered(2, 4), sorted(secondInbox.texts()));

        first.shutdown();
        s.send(queues, numbered(4, 8));
        secondInbox.awaitAll(numbered(4, 8));
        s.expect("second member, once alone", numbered(2, 8), sorted(secondInbox.texts()));
    }

    private static void broadcast(Scenario s) throws Exception {
        List<MessageQueue> queues = s.createTopic(2);
        List<Inbox> inboxes = new ArrayList<>();
        for (int member = 0; member < 2; member++) {
            DefaultMQPushConsumer consumer = s.pushConsumer(s.name, s.name);
            // The enum moved to another package in 5.x.
            var model = consumer.getMessageModel();
            consumer.setMessageModel(Enum.valueOf(model.getDeclaringClass(), "BROADCASTING"));
            inboxes.add(s.listen(consumer));
            await("both queues", () -> Scenario.assigned(consumer, s.name).size() == 2);
        }
        s.send(queues, numbered(0, 20));
        for (Inbox inbox : inboxes) {
            s.expect(
                    "member " + inboxes.indexOf(inbox),
                    numbered(0, 20),
                    sorted(bodies(inbox.take(20))));
        }
    }

    private static void beforeTopic(Scenario s) throws Exception {
        Inbox inbox = s.listen();
        s.producer().send(message(s.name, "the very first"));
        s.expect("bodies", List.of("the very first"), bodies(inbox.take(1)));
    }

    private static void tags(Scenario s) throws Exception {
        MessageQueue queue = s.createTopic(1).get(0);
        // "Aa" and "BB" have the same hash code.
        for (String tag : List.of("Aa", "BB", "paid", "pai", "已付", "Paid")) {
            s.producer().send(message(s.name, tag, tag));
        }
        s.producer().send(message(s.name, "untagged"));
        List<Message> unwanted =
                numbered(0, 1000).stream().map(n -> message(s.name, "no", n)).toList();
        s.producer().send(unwanted, queue);
        s.producer().send(message(s.name, "paid", "last"));
        DefaultMQPushConsumer consumer = s.pushConsumer(s.name, s.name);
        consumer.subscribe(s.name, "Aa || paid||已付");
        s.expect("bodies", List.of("Aa", "paid", "已付"), s.listen(consumer).before("last"));
    }

    private static void sql(Scenario s) throws Exception {
        s.createTopic(1);
        List<String> regions = List.of("eu", "us", "eu-west");
        for (int number = 0; number < 8; number++) {
            Message message = message(s.name, number % 2 == 0 ? "even" : "odd", "" + number);
            message.putUserProperty("qty", "" + number);
            if (number < 6) {
                message.putUserProperty("region", regions.get(number % 3));
            }
            s.producer().send(message);
        }
        s.producer().send(message(s.name, "last", "last"));
        Map<String, String> cases =
                new TreeMap<>(
                        Map.of(
                                "qty BETWEEN 2 AND 5 AND TAGS = 'even'", "24",
                                "region IN ('eu', 'us') AND NOT (qty < 1.5)", "34",
                                "region IS NULL OR qty <= 0", "067",
                                "region <> 'eu'", "1245"));
        int groups = 0;
        for (var each : cases.entrySet()) {
            DefaultMQPushConsumer consumer = s.pushConsumer(s.name + "-" + groups++, s.name);
            consumer.subscribe(
                    s.name, MessageSelector.bySql("(" + each.getKey() + ") OR TAGS = 'last'"));
            s.expect(
                    "matches of filter " + groups,
                    each.getValue(),
                    String.join("", s.listen(consumer).before("last")));
            consumer.shutdown();
        }
        DefaultMQPushConsumer mistaken = s.pushConsumer(s.name + "-mistaken", s.name);
        mistaken.subscribe(s.name, MessageSelector.bySql("qty >"));
        s.expect("reply to a broken filter", 23, Scenario.replyCode(() -> s.listen(mistaken)));
    }

    private static void namespaces(Scenario s) throws Exception {
        Map<String, Inbox> inboxes = new TreeMap<>();
        for (String namespace : List.of("blue", "green")) {
            s.createTopic(namespace + "%" + s.name, 1);
            s.start(new DefaultMQProducer(namespace, s.name)).send(message(s.name, namespace));
            Inbox inbox = new Inbox();
            inboxes.put(namespace, inbox);
            var consumer =
                    s.own(
                            new DefaultMQPushConsumer(namespace, s.name),
                            DefaultMQPushConsumer::shutdown);
            consumer.subscribe(s.name, "*");
            consumer.registerMessageListener(Retries.failing(inbox, 1));
            consumer.start();
        }
        for (var each : inboxes.entrySet()) {
            List<MessageExt> got = each.getValue().take(2);
            s.expect(each.getKey() + " bodies", List.of(each.getKey(), each.getKey()), bodies(got));
            s.expect(each.getKey() + " topic on a retry", s.name, got.get(1).getTopic());
        }
    }

    private static void trace(Scenario s) throws Exception {
        s.createTopic(1);
        // With no topic named, traces go to the broker's own.
        DefaultMQProducer producer = s.start(new DefaultMQProducer(s.name, true, null));
        var consumer =
                s.own(
                        new DefaultMQPushConsumer(s.name, true, null),
                        DefaultMQPushConsumer::shutdown);
        consumer.subscribe(s.name, "*");
        s.listen(consumer);
        String id = producer.send(message(s.name, "traced")).getMsgId();
        Set<String> steps = new TreeSet<>();
        await(
                "three steps, found by the message's id",
                () -> {
                    for (MessageExt each : Lookups.byKey(s, "RMQ_SYS_TRACE_TOPIC", id)) {
                        for (TraceContext step :
                                TraceDataEncoder.decoderFromTraceDataString(body(each))) {
                            steps.add(step.getTraceType().name());
                        }
                    }
                    return steps.size() >= 3;
                });
        s.expect("steps", Set.of("Pub", "SubBefore", "SubAfter"), steps);
    }
}
