package scenarios;

import static scenarios.Messages.bodies;
import static scenarios.Messages.message;
import static scenarios.Messages.numbered;
import static scenarios.Messages.sorted;
import static scenarios.Waiting.await;

import org.apache.rocketmq.client.consumer.DefaultLitePullConsumer;
import org.apache.rocketmq.client.consumer.PullResult;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;

/** Lite pull consumers, and pulls by offset. */
final class Pulls {
    static final Map<String, Scenario.Script> ALL =
            Map.of(
                    "lite-subscribe", Pulls::subscribe,
                    "lite-assign", Pulls::assign,
                    "lite-seek", Pulls::seek,
                    "pull-edges", Pulls::edges);

    private Pulls() {}

    private static DefaultLitePullConsumer liteConsumer(Scenario s) {
        var consumer =
                s.own(new DefaultLitePullConsumer(s.name), DefaultLitePullConsumer::shutdown);
        consumer.setAutoCommit(false);
        consumer.setConsumerPullTimeoutMillis(Scenario.TIMEOUT_MS);
        // A lite consumer announces itself only by its periodic heartbeat.
        consumer.setHeartbeatBrokerInterval(2000);
        return consumer;
    }

    private static List<String> poll(DefaultLitePullConsumer consumer, int count) throws Exception {
        List<String> texts = new ArrayList<>();
        await(
                count + " polled messages",
                () -> {
                    texts.addAll(bodies(consumer.poll(100)));
                    return texts.size() >= count;
                });
        return texts;
    }

    private static void subscribe(Scenario s) throws Exception {
        List<MessageQueue> queues = s.createTopic(2);
        s.send(queues, numbered(0, 30));
        DefaultLitePullConsumer first = liteConsumer(s);
        first.subscribe(s.name, "*");
        first.start();
        s.expect("bodies", numbered(0, 30), sorted(poll(first, 30)));
        first.commitSync();
        s.awaitCommitted(s.name, queues);
        first.shutdown();

        s.send(queues, numbered(30, 34));
        DefaultLitePullConsumer second = liteConsumer(s);
        second.subscribe(s.name, "*");
        second.start();
        s.expect("bodies after a restart", numbered(30, 34), sorted(poll(second, 4)));
    }

    private static void assign(Scenario s) throws Exception {
        List<MessageQueue> queues = s.createTopic(2);
        for (MessageQueue queue : queues) {
            for (String tag : List.of("no", "yes", "no", "yes")) {
                s.producer().send(message(s.name, tag, tag + queue.getQueueId()), queue);
            }
        }
        s.read(s.name, 8);
        DefaultLitePullConsumer consumer = liteConsumer(s);
        consumer.setSubExpressionForAssign(s.name, "yes");
        consumer.start();
        s.expect("queues", 2, consumer.fetchMessageQueues(s.name).size());
        consumer.assign(queues.subList(1, 2));
        s.expect("bodies", List.of("yes1", "yes1"), poll(consumer, 2));
    }

    private static void seek(Scenario s) throws Exception {
        List<MessageQueue> queues = s.createTopic(1);
        MessageQueue queue = queues.get(0);
        s.send(queues, numbered(0, 5));
        long earlyMs = s.read(s.name, 5).get(4).getStoreTimestamp();
        await("the clock to move", () -> System.currentTimeMillis() > earlyMs + 1);
        s.send(queues, numbered(5, 10));
        long lateMs = s.read(s.name, 10).get(5).getStoreTimestamp();

        DefaultLitePullConsumer consumer = liteConsumer(s);
        consumer.start();
        consumer.assign(queues);
        s.expect("from the start", numbered(0, 10), poll(consumer, 10));
        consumer.seek(queue, 7);
        s.expect("from offset 7", numbered(7, 10), poll(consumer, 3));
        consumer.seekToBegin(queue);
        s.expect("from the start again", numbered(0, 10), poll(consumer, 10));
        s.expect("offset at a message's time", 5L, consumer.offsetForTimestamp(queue, lateMs));
        s.expect("offset before all", 0L, consumer.offsetForTimestamp(queue, 1L));
        s.expect("offset after all", 10L, consumer.offsetForTimestamp(queue, lateMs + 3_600_000));
        consumer.seekToEnd(queue);
        s.send(queues, numbered(10, 11));
        s.expect("from the end", numbered(10, 11), poll(consumer, 1));
    }

    private static void edges(Scenario s) throws Exception {
        List<MessageQueue> queues = s.createTopic(1);
        MessageQueue queue = queues.get(0);
        s.expect("empty queue", "NO_NEW_MSG next 0 of 0..0", pull(s, queue, "*", 0));
        s.send(queues, numbered(0, 5));
        MessageExt first = s.read(s.name, 5).get(0);
        s.expect("middle", "FOUND next 3 of 0..5", pull(s, queue, "*", 1));
        s.expect("end", "NO_NEW_MSG next 5 of 0..5", pull(s, queue, "*", 5));
        s.expect("past the end", "OFFSET_ILLEGAL next 5 of 0..5", pull(s, queue, "*", 9));
        s.expect("no match", "NO_MATCHED_MSG next 5 of 0..5", pull(s, queue, "absent", 0));
        s.expect("lowest offset", 0L, s.reader().minOffset(queue));
        s.same(
                "earliest time is the first message's",
                first.getStoreTimestamp(),
                s.reader().earliestMsgStoreTime(queue));
        var missing = new MessageQueue(s.name + "-missing", queue.getBrokerName(), 0);
        s.expect(
                "reply for a missing topic",
                17,
                Scenario.replyCode(() -> pull(s, missing, "*", 0)));
    }

    private static String pull(Scenario s, MessageQueue queue, String tags, long offset)
            throws Exception {
        PullResult result = s.reader().pull(queue, tags, offset, 2, Scenario.TIMEOUT_MS);
        return "%s next %d of %d..%d"
                .formatted(
                        result.getPullStatus(),
                        result.getNextBeginOffset(),
                        result.getMinOffset(),
                        result.getMaxOffset());
    }
}
