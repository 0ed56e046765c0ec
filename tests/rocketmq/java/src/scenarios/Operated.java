package scenarios;

import static scenarios.Messages.bodies;
import static scenarios.Messages.body;
import static scenarios.Messages.message;
import static scenarios.Messages.numbered;
import static scenarios.Waiting.await;

import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.compression.CompressionType;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.remoting.exception.RemotingException;

import java.net.InetSocketAddress;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicInteger;

/** Scenarios that run only by name, as they need someone to work on the broker meanwhile. */
final class Operated {
    static final Map<String, Scenario.Script> ALL =
            Map.of(
                    "restart",
                    Operated::restart,
                    "crossing",
                    Operated::crossing,
                    "inspected",
                    Operated::inspected,
                    "sought",
                    Operated::sought,
                    "advertised",
                    Operated::advertised);

    private Operated() {}

    /** The broker is killed and started again under a producer and an orderly consumer. */
    private static void restart(Scenario s) throws Exception {
        List<MessageQueue> queues = s.createTopic(2);
        Inbox inbox = new Inbox();
        Groups.orderlyMember(s, inbox);
        s.send(queues, numbered(0, 20));
        s.awaitCommitted(s.name, queues);
        int handled = inbox.texts().size();

        AtomicInteger confirmed = new AtomicInteger(20);
        AtomicInteger stopAt = new AtomicInteger(Integer.MAX_VALUE);
        s.producer().setSendMsgTimeout(5000);
        Future<?> sending =
                Executors.newSingleThreadExecutor()
                        .submit(
                                () -> {
                                    for (int number = confirmed.get();
                                            number < stopAt.get();
                                            number++) {
                                        Message message =
                                                message(
                                                        s.name,
                                                        numbered(number, number + 1).get(0));
                                        MessageQueue queue = queues.get(number % 2);
                                        await(
                                                "a confirmed send",
                                                () -> isConfirmed(s, message, queue));
                                        confirmed.incrementAndGet();
                                    }
                                    return null;
                                });
        inbox.take(handled + 50);
        s.ask("restart");
        stopAt.set(confirmed.get() + 100);
        Waiting.result(sending);
        inbox.awaitAll(numbered(0, confirmed.get()));
        List<String> all = inbox.texts();
        Groups.expectOrder(s, all, 2, confirmed.get());
        Groups.expectNoneBelow(s, "a restart", all.subList(handled, all.size()), 20);
    }

    private static boolean isConfirmed(Scenario s, Message message, MessageQueue queue)
            throws Exception {
        try {
            return s.producer().send(message, queue).getSendStatus() == SendStatus.SEND_OK;
        } catch (RemotingException down) {
            return false;
        }
    }

    /** The other side checks what this sends, and sends the same back through the native API. */
    private static void crossing(Scenario s) throws Exception {
        s.createTopic(1);
        byte[] binary = {0, -1, 1, 2, -128};
        Message sent = new Message(s.name, "paid", "order-7 customer-12", -42, binary, true);
        sent.putUserProperty("region", "华东");
        sent.putUserProperty("__SHARDINGKEY", "customer-12");
        String id = s.producer().send(sent).getMsgId();
        String text = "a line that repeats\n".repeat(500);
        for (CompressionType codec : CompressionType.values()) {
            Sends.compressing(s, codec).send(message(s.name, codec.name(), text));
        }
        MessageExt original = s.read(s.name, 4).get(0);
        s.ask(
                "echo %s %d %d"
                        .formatted(
                                id,
                                original.getBornTimestamp(),
                                ((InetSocketAddress) original.getBornHost()).getPort()));

        List<MessageExt> got = s.listen(s.pushConsumer(s.name, s.name + "-echo")).take(6);
        MessageExt echo = got.get(0);
        s.same("body", Arrays.toString(binary), Arrays.toString(echo.getBody()));
        s.same("id", id, echo.getMsgId());
        s.same("birth time", original.getBornTimestamp(), echo.getBornTimestamp());
        s.same("born host", original.getBornHost(), echo.getBornHost());
        s.expect("flag", -42, echo.getFlag());
        for (String property : List.of("TAGS", "KEYS", "region", "__SHARDINGKEY")) {
            s.same(property, sent.getProperty(property), echo.getProperty(property));
        }
        for (MessageExt each : got.subList(1, 4)) {
            s.same(each.getTags() + " body", text, body(each));
        }
        s.expect("a message with a body alone", "bare", body(got.get(4)));
        s.expect("it has an id", false, got.get(4).getMsgId().isEmpty());
        s.expect("a gzip body", "zipped", body(got.get(5)));
    }

    /** Holds a group still: five matching messages behind, and with a member that disagrees. */
    private static void inspected(Scenario s) throws Exception {
        List<MessageQueue> queues = s.createTopic(1);
        CountDownLatch inspected = new CountDownLatch(1);
        DefaultMQPushConsumer reader = s.pushConsumer(s.name, s.name);
        reader.subscribe(s.name, "paid");
        reader.setPersistConsumerOffsetInterval(500);
        reader.registerMessageListener(
                (MessageListenerOrderly)
                        (messages, context) ->
                                body(messages.get(0)).equals("held") && inspected.getCount() > 0
                                        ? ConsumeOrderlyStatus.SUSPEND_CURRENT_QUEUE_A_MOMENT
                                        : ConsumeOrderlyStatus.SUCCESS);
        reader.start();
        s.producer().send(message(s.name, "paid", "handled"));
        s.awaitCommitted(s.name, queues);
        for (String tag : List.of("paid", "sent", "paid", "paid", "sent", "paid", "paid")) {
            s.producer().send(message(s.name, tag, "held"));
        }
        DefaultMQPushConsumer dissenter = s.pushConsumer(s.name, s.name);
        dissenter.subscribe(s.name, "sent");
        s.listen(dissenter);
        s.ask("behind " + reader.buildMQClientId() + " " + dissenter.buildMQClientId());

        dissenter.shutdown();
        inspected.countDown();
        s.awaitCommitted(s.name, queues);
        reader.shutdown();
        s.ask("finished");
    }

    /** An operator moves a group before its first start, and again while it runs. */
    private static void sought(Scenario s) throws Exception {
        List<MessageQueue> queues = s.createTopic(1);
        s.send(queues, List.of("old"));
        s.ask("seek latest");
        Inbox inbox = s.listen();
        s.send(queues, List.of("new"));
        s.expect("bodies before the new one", List.of(), inbox.before("new"));
        s.ask("seek earliest");
        s.expect("bodies", List.of("new", "old", "new"), bodies(inbox.take(3)));
    }

    /** The one address that the program was given is the only one that it is ever told. */
    private static void advertised(Scenario s) throws Exception {
        MessageQueue queue = s.createTopic(1).get(0);
        s.send(List.of(queue), numbered(0, 1));
        String given = s.producer().getNamesrvAddr();
        s.same(
                "route",
                given,
                s.producer()
                        .getDefaultMQProducerImpl()
                        .getMqClientFactory()
                        .findBrokerAddressInPublish(queue.getBrokerName()));
        s.same("store host", "/" + given, s.listen().take(1).get(0).getStoreHost().toString());
    }
}
