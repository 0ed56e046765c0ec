package scenarios;

import static scenarios.Messages.body;
import static scenarios.Messages.message;

import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;

import java.util.List;
import java.util.Map;

/** Retries and dead letters. */
final class Retries {
    static final Map<String, Scenario.Script> ALL =
            Map.of(
                    "retry", Retries::retry,
                    "retry-exhausted", Retries::exhausted,
                    "retry-refused", Retries::refused,
                    "retry-orderly", Retries::orderly);

    private Retries() {}

    /** Fails each message this many times. */
    static MessageListenerConcurrently failing(Inbox inbox, int failures) {
        return (messages, context) -> {
            inbox.add(messages);
            return messages.get(0).getReconsumeTimes() < failures
                    ? ConsumeConcurrentlyStatus.RECONSUME_LATER
                    : ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        };
    }

    /** The body is long enough to be compressed. */
    private static SendResult sendOrder(Scenario s) throws Exception {
        s.createTopic(1);
        Message message = message(s.name, "paid", "order 7 ".repeat(1000));
        message.setKeys("order-7");
        message.setFlag(9);
        message.putUserProperty("region", "eu");
        return s.producer().send(message);
    }

    private static void expectOrder(Scenario s, String what, SendResult sent, MessageExt copy) {
        s.same(what + " keeps the body", "order 7 ".repeat(1000), body(copy));
        s.expect(
                what + " keeps the fields",
                "paid order-7 9 eu",
                String.join(
                        " ",
                        copy.getTags(),
                        copy.getKeys(),
                        "" + copy.getFlag(),
                        copy.getUserProperty("region")));
        s.same(what + " keeps the id", sent.getMsgId(), copy.getMsgId());
        s.expect(what + " names its topic", s.name, copy.getProperty("RETRY_TOPIC"));
    }

    private static List<Integer> counts(Inbox inbox) {
        return inbox.arrivals().stream().map(Inbox.Arrival::reconsumeTimes).toList();
    }

    private static void retry(Scenario s) throws Exception {
        SendResult sent = sendOrder(s);
        Inbox inbox = new Inbox();
        DefaultMQPushConsumer consumer = s.pushConsumer(s.name, s.name);
        consumer.subscribe(s.name, "paid");
        consumer.registerMessageListener(failing(inbox, 2));
        consumer.start();
        List<MessageExt> got = inbox.take(3);
        s.expect("reconsume times", List.of(0, 1, 2), counts(inbox));
        MessageExt last = got.get(2);
        expectOrder(s, "a retry", sent, last);
        s.expect("topic", s.name, last.getTopic());
        s.same(
                "origin is the first copy",
                sent.getOffsetMsgId(),
                last.getProperty("ORIGIN_MESSAGE_ID"));
        s.same("birth time is kept", got.get(0).getBornTimestamp(), last.getBornTimestamp());
        s.same("born host is kept", got.get(0).getBornHost(), last.getBornHost());
        for (int retry = 1; retry <= 2; retry++) {
            long waitedMs =
                    inbox.arrivals().get(retry).atMs() - inbox.arrivals().get(retry - 1).atMs();
            s.expect(
                    "retry " + retry + " waits for level " + (retry + 2),
                    true,
                    waitedMs >= Delays.levelMs(retry + 2));
        }
    }

    private static void exhausted(Scenario s) throws Exception {
        SendResult sent = sendOrder(s);
        Inbox inbox = new Inbox();
        DefaultMQPushConsumer consumer = s.pushConsumer(s.name, s.name);
        consumer.setMaxReconsumeTimes(2);
        consumer.registerMessageListener(failing(inbox, Integer.MAX_VALUE));
        consumer.start();
        MessageExt letter = deadLetter(s, sent);
        s.expect("reconsume times", List.of(0, 1, 2), counts(inbox));
        s.expect("the letter's reconsume times", 3, letter.getReconsumeTimes());
    }

    private static void refused(Scenario s) throws Exception {
        SendResult sent = sendOrder(s);
        Inbox inbox = new Inbox();
        DefaultMQPushConsumer consumer = s.pushConsumer(s.name, s.name);
        consumer.registerMessageListener(
                (MessageListenerConcurrently)
                        (messages, context) -> {
                            context.setDelayLevelWhenNextConsume(-1);
                            return failing(inbox, Integer.MAX_VALUE)
                                    .consumeMessage(messages, context);
                        });
        consumer.start();
        MessageExt letter = deadLetter(s, sent);
        s.expect("reconsume times", List.of(0), counts(inbox));
        s.expect("the letter's reconsume times", 1, letter.getReconsumeTimes());
    }

    private static void orderly(Scenario s) throws Exception {
        SendResult sent = sendOrder(s);
        s.producer().send(message(s.name, "next"));
        Inbox inbox = new Inbox();
        DefaultMQPushConsumer consumer = s.pushConsumer(s.name, s.name);
        consumer.setMaxReconsumeTimes(2);
        consumer.setSuspendCurrentQueueTimeMillis(10);
        consumer.registerMessageListener(
                (MessageListenerOrderly)
                        (messages, context) -> {
                            inbox.add(messages);
                            return body(messages.get(0)).equals("next")
                                    ? ConsumeOrderlyStatus.SUCCESS
                                    : ConsumeOrderlyStatus.SUSPEND_CURRENT_QUEUE_A_MOMENT;
                        });
        consumer.start();
        s.expect("attempts before the next message", 3, inbox.before("next").size());
        MessageExt letter = s.read("%DLQ%" + s.name, 1).get(0);
        s.same("the letter keeps the body", "order 7 ".repeat(1000), body(letter));
        s.same("the letter keeps the id", sent.getMsgId(), letter.getMsgId());
        s.observe("the letter's reconsume times", letter.getReconsumeTimes());
    }

    private static MessageExt deadLetter(Scenario s, SendResult sent) throws Exception {
        List<MessageExt> letters = s.read("%DLQ%" + s.name, 1);
        s.expect("dead letters", 1, letters.size());
        expectOrder(s, "the letter", sent, letters.get(0));
        s.same(
                "the letter's origin is the first copy",
                sent.getOffsetMsgId(),
                letters.get(0).getProperty("ORIGIN_MESSAGE_ID"));
        return letters.get(0);
    }
}
