package scenarios;

import static scenarios.Messages.message;
import static scenarios.Waiting.await;
import static scenarios.Waiting.eventually;

import org.apache.rocketmq.client.ClientConfig;
import org.apache.rocketmq.client.consumer.DefaultMQPullConsumer;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.PullResult;
import org.apache.rocketmq.client.consumer.store.ReadOffsetType;
import org.apache.rocketmq.client.consumer.store.RemoteBrokerOffsetStore;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

import java.io.IOException;
import java.util.ArrayList;
import java.util.Deque;
import java.util.List;
import java.util.Objects;
import java.util.Set;
import java.util.TreeSet;
import java.util.concurrent.Callable;
import java.util.concurrent.ConcurrentLinkedDeque;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.Consumer;
import java.util.stream.Collectors;

/**
 * One scenario's names, clients and observations.
 *
 * <p>Its topics and groups start with its name, so scenarios never meet. Clients keep their default
 * settings, but for longer timeouts, unless a scenario says otherwise.
 */
final class Scenario {
    interface Script {
        void run(Scenario scenario) throws Exception;
    }

    static final int TIMEOUT_MS = 60_000;

    /** The template from which clients make topics. */
    private static final String TEMPLATE_TOPIC = "TBW102";

    private static final int SHOWN_CHARACTERS_MAX = 400;

    /** Also the name of its first topic and of its first consumer group. */
    final String name;

    final boolean onApogee;
    private final Deque<Runnable> shutdowns = new ConcurrentLinkedDeque<>();
    private final AtomicInteger clients = new AtomicInteger();
    private boolean failed;
    private DefaultMQProducer producer;
    private DefaultMQPullConsumer reader;

    Scenario(String name, boolean onApogee) {
        this.name = name;
        this.onApogee = onApogee;
    }

    boolean passes(Script script) {
        long began = System.nanoTime();
        try {
            script.run(this);
        } catch (Exception | AssertionError error) {
            failed = true;
            new AssertionError(name + " FAILED", error).printStackTrace();
        }
        System.err.printf("%s took %.1f s%n", name, (System.nanoTime() - began) / 1e9);
        shutdowns.forEach(Runnable::run);
        return !failed;
    }

    /** Records a value, for comparing brokers. */
    void observe(String what, Object value) {
        String text = String.valueOf(value);
        if (text.length() > SHOWN_CHARACTERS_MAX) {
            text = "%d characters with hash %08x".formatted(text.length(), text.hashCode());
        }
        Main.OUTPUT.println(name + ": " + what + " = " + text);
    }

    /** Records a value that every broker must give. */
    void expect(String what, Object expected, Object actual) {
        observe(what, actual);
        require(what, expected, actual);
    }

    /** Records a value on which Apogee differs from RocketMQ, or may. */
    void promise(String what, Object expected, Object actual) {
        observe(what, actual);
        if (onApogee) {
            require(what, expected, actual);
        }
    }

    /** Waits until a value settles where it should on this broker, and records it. */
    <T> void differs(String what, T rocketMq, T apogee, Callable<T> actual) throws Exception {
        T expected = onApogee ? apogee : rocketMq;
        await(what + " = " + expected, () -> expected.equals(actual.call()));
        observe(what, expected);
    }

    /** Checks a value that changes from run to run, and records only that it held. */
    void same(String what, Object expected, Object actual) {
        observe(what, Objects.equals(expected, actual));
        require(what, expected, actual);
    }

    private void require(String what, Object expected, Object actual) {
        if (!Objects.equals(expected, actual)) {
            failed = true;
            System.err.printf("%s FAILED: %s: expected %s, got %s%n", name, what, expected, actual);
        }
    }

    /** Asks whoever started the program to do something, and waits for a line in answer. */
    void ask(String request) throws IOException {
        Main.OUTPUT.println("? " + request);
        Objects.requireNonNull(Main.INPUT.readLine(), "no answer to " + request);
    }

    /** The broker's reply code to a call, however deep the client wraps it. */
    static int replyCode(Callable<?> call) throws Exception {
        try {
            call.call();
            return 0;
        } catch (MQBrokerException error) {
            return error.getResponseCode();
        } catch (MQClientException error) {
            Throwable cause = error;
            while (cause.getCause() != null) {
                cause = cause.getCause();
            }
            return cause instanceof MQBrokerException refusal
                    ? refusal.getResponseCode()
                    : ((MQClientException) cause).getResponseCode();
        }
    }

    /** Gives a client its own connection and id, as if it were a process of its own. */
    <C extends ClientConfig> C own(C client, Consumer<C> shutdown) {
        client.setInstanceName(name + "-" + clients.incrementAndGet());
        client.setMqClientApiTimeout(TIMEOUT_MS);
        atEnd(() -> shutdown.accept(client));
        return client;
    }

    void atEnd(Runnable shutdown) {
        shutdowns.push(shutdown);
    }

    <P extends DefaultMQProducer> P start(P unstarted) throws Exception {
        own(unstarted, DefaultMQProducer::shutdown).setSendMsgTimeout(TIMEOUT_MS);
        unstarted.start();
        // On a busy machine a first call can miss the client's fixed 3 s for connecting.
        var inner = unstarted.getDefaultMQProducerImpl();
        eventually("a connection", () -> inner.fetchPublishMessageQueues(TEMPLATE_TOPIC));
        return unstarted;
    }

    DefaultMQProducer producer() throws Exception {
        if (producer == null) {
            producer = start(new DefaultMQProducer(name + "-producer"));
        }
        return producer;
    }

    /** A consumer of every tag, not yet started. */
    DefaultMQPushConsumer pushConsumer(String group, String topic) throws MQClientException {
        var consumer = own(new DefaultMQPushConsumer(group), DefaultMQPushConsumer::shutdown);
        consumer.setAwaitTerminationMillisWhenShutdown(TIMEOUT_MS);
        consumer.subscribe(topic, "*");
        return consumer;
    }

    /** Starts a consumer on one thread, so that a queue's last message proves what came before. */
    Inbox listen(DefaultMQPushConsumer consumer) throws MQClientException {
        Inbox inbox = new Inbox();
        consumer.setConsumeThreadMin(1);
        consumer.registerMessageListener(inbox.concurrently());
        consumer.start();
        return inbox;
    }

    /** Listens to the scenario's first topic, in its first group. */
    Inbox listen() throws MQClientException {
        return listen(pushConsumer(name, name));
    }

    /** Makes the scenario's first topic. */
    List<MessageQueue> createTopic(int queues) throws Exception {
        return createTopic(name, queues);
    }

    List<MessageQueue> createTopic(String topic, int queues) throws Exception {
        eventually(
                "a new topic",
                () -> {
                    producer()
                            .getDefaultMQProducerImpl()
                            .createTopic(TEMPLATE_TOPIC, topic, queues);
                    return topic;
                });
        return queues(topic);
    }

    List<MessageQueue> queues(String topic) throws Exception {
        return eventually("a route to " + topic, () -> producer().fetchPublishMessageQueues(topic))
                .stream()
                .sorted()
                .toList();
    }

    /** Sends the bodies to the queues in turn. */
    void send(List<MessageQueue> queues, List<String> texts) throws Exception {
        for (int index = 0; index < texts.size(); index++) {
            MessageQueue queue = queues.get(index % queues.size());
            producer().send(message(queue.getTopic(), texts.get(index)), queue);
        }
    }

    /** A consumer that names queue and offset in each call. */
    DefaultMQPullConsumer reader() throws MQClientException {
        if (reader == null) {
            reader =
                    own(
                            new DefaultMQPullConsumer(name + "-reader"),
                            DefaultMQPullConsumer::shutdown);
            reader.start();
        }
        return reader;
    }

    /** Waits until a topic holds at least this many messages, and returns all, queue by queue. */
    List<MessageExt> read(String topic, int count) throws Exception {
        List<MessageQueue> queues = queues(topic);
        return eventually(
                count + " messages in " + topic,
                () -> {
                    List<MessageExt> found = new ArrayList<>();
                    for (MessageQueue queue : queues) {
                        long offset = 0;
                        while (offset < reader().maxOffset(queue)) {
                            PullResult result = reader().pull(queue, "*", offset, 32, TIMEOUT_MS);
                            found.addAll(
                                    Objects.requireNonNullElse(
                                            result.getMsgFoundList(), List.of()));
                            offset = result.getNextBeginOffset();
                        }
                    }
                    return found.size() >= count ? found : null;
                });
    }

    /** Waits until the broker has the group's progress at the end of these queues. */
    void awaitCommitted(String group, List<MessageQueue> queues) throws Exception {
        var client = producer().getDefaultMQProducerImpl().getMqClientFactory();
        var store = new RemoteBrokerOffsetStore(client, group);
        for (MessageQueue queue : queues) {
            await(
                    "progress to the end of " + queue,
                    () ->
                            store.readOffset(queue, ReadOffsetType.READ_FROM_STORE)
                                    == producer().maxOffset(queue));
        }
    }

    /** The numbers of the queues of a topic that a consumer now reads. */
    static Set<Integer> assigned(DefaultMQPushConsumer consumer, String topic) {
        return consumer
                .getDefaultMQPushConsumerImpl()
                .getRebalanceImpl()
                .getProcessQueueTable()
                .entrySet()
                .stream()
                .filter(
                        each ->
                                each.getKey().getTopic().equals(topic)
                                        && !each.getValue().isDropped())
                .map(each -> each.getKey().getQueueId())
                .collect(Collectors.toCollection(TreeSet::new));
    }
}
