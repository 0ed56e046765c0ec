package scenarios;

import static scenarios.Messages.bodies;
import static scenarios.Messages.body;
import static scenarios.Messages.message;
import static scenarios.Messages.sorted;

import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageAccessor;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.function.BiFunction;

/** Delay levels and timers. */
final class Delays {
    static final Map<String, Scenario.Script> ALL =
            Map.of(
                    "delay-levels", Delays::levels,
                    "delay-timers", Delays::timers,
                    "delay-retried", Delays::retried);

    /** The levels that the broker is started with. */
    static final List<Integer> LEVEL_SECONDS = List.of(1, 3, 1, 2, 4);

    private Delays() {}

    static long levelMs(int level) {
        return 1000L * LEVEL_SECONDS.get(Math.min(level, LEVEL_SECONDS.size()) - 1);
    }

    private static void levels(Scenario s) throws Exception {
        MessageQueue queue = s.createTopic(2).get(1);
        Inbox inbox = s.listen();
        for (int level : List.of(99, 2, 1)) {
            Message message = message(s.name, "" + level);
            message.setDelayTimeLevel(level);
            s.producer().send(message, queue);
        }
        List<MessageExt> got = new ArrayList<>(inbox.take(3));
        got.sort(Comparator.comparing(Messages::body));
        s.expect("bodies", List.of("1", "2", "99"), bodies(got));
        for (MessageExt each : got) {
            int level = Integer.parseInt(body(each));
            s.expect(
                    "level " + level + " is not early",
                    true,
                    each.getStoreTimestamp() >= each.getBornTimestamp() + levelMs(level));
            s.expect("queue of level " + level, 1, each.getQueueId());
            s.observe("level " + level + " reads back as", each.getDelayTimeLevel());
        }
    }

    /** The 4.9 client has no setters for these properties. */
    private static Message timer(Scenario s, String property, Object value) {
        Message message = message(s.name, property);
        MessageAccessor.putProperty(message, property, value.toString());
        return message;
    }

    private static void timers(Scenario s) throws Exception {
        MessageQueue queue = s.createTopic(1).get(0);
        Inbox inbox = s.listen();
        long dueMs = System.currentTimeMillis() + 3000;
        Map<String, Long> values =
                Map.of("TIMER_DELAY_SEC", 3L, "TIMER_DELAY_MS", 3000L, "TIMER_DELIVER_MS", dueMs);
        for (var each : values.entrySet()) {
            s.producer().send(timer(s, each.getKey(), each.getValue()));
        }
        List<MessageExt> got = new ArrayList<>(inbox.take(3));
        got.sort(Comparator.comparing(Messages::body));
        for (MessageExt each : got) {
            // RocketMQ rounds a due time down to its second.
            long slackMs = s.onApogee ? 0 : 1000;
            s.expect(
                    body(each) + " is not early",
                    true,
                    each.getStoreTimestamp() >= dueMs - slackMs);
            s.same(
                    body(each) + " is kept",
                    "" + values.get(body(each)),
                    each.getProperty(body(each)));
        }
        s.producer().send(timer(s, "TIMER_DELIVER_MS", 1000));
        s.expect("messages, with one due long ago", 4, inbox.take(4).size());

        BiFunction<String, Object, Callable<?>> sending =
                (property, value) -> () -> s.producer().send(timer(s, property, value), queue);
        s.expect(
                "reply to a delay that is no number",
                13,
                Scenario.replyCode(sending.apply("TIMER_DELAY_MS", "soon")));
        s.promise(
                "reply to a delay of 30 days",
                0,
                Scenario.replyCode(sending.apply("TIMER_DELAY_SEC", 30 * 86_400)));
        s.expect(
                "reply to a delay of 500 days",
                13,
                Scenario.replyCode(sending.apply("TIMER_DELAY_SEC", 500 * 86_400)));
    }

    /** A retry carries the properties that delayed the first copy. */
    private static void retried(Scenario s) throws Exception {
        s.createTopic(1);
        Inbox inbox = new Inbox();
        DefaultMQPushConsumer consumer = s.pushConsumer(s.name, s.name);
        consumer.setMaxReconsumeTimes(1);
        consumer.registerMessageListener(Retries.failing(inbox, Integer.MAX_VALUE));
        consumer.start();
        Message levelled = message(s.name, "DELAY");
        levelled.setDelayTimeLevel(1);
        s.producer().send(levelled);
        s.producer().send(timer(s, "TIMER_DELAY_SEC", 2));
        s.expect(
                "dead letters",
                List.of("DELAY", "TIMER_DELAY_SEC"),
                sorted(bodies(s.read("%DLQ%" + s.name, 2))));
        s.expect("deliveries", 4, inbox.messages().size());
    }
}
