import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.*;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.*;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.*;

import java.util.*;
import java.util.concurrent.*;
import java.util.concurrent.atomic.AtomicReference;
import java.util.function.Consumer;

/**
 * Loads a broker through RocketMQ's Remoting client: {@code RocketLoad ADDRESS}.
 *
 * <p>It does not know which broker it talks to.
 */
@SuppressWarnings("deprecation")
public class RocketLoad {
    static final int QUEUES = 8;
    static final int PATIENCE_SECONDS = 120;
    static String address;
    static DefaultMQProducer producer;
    static int groups;

    record Topic(String name, List<MessageQueue> queues, byte[][] bodies) {
        Message message(int number) {
            return new Message(name, bodies[number % bodies.length]);
        }
    }

    public static void main(String[] arguments) {
        address = arguments[0];
        Job.serve(RocketLoad::connect, RocketLoad::run);
    }

    static void connect() throws Exception {
        producer = new DefaultMQProducer("bench");
        producer.setNamesrvAddr(address);
        producer.setSendMsgTimeout(PATIENCE_SECONDS * 1000);
        producer.start();
    }

    static void run(Job job) throws Exception {
        Topic topic = createTopic(job);
        switch (job.workload()) {
            case "lone" -> sendAlone(job, topic);
            case "many" -> send(job, topic, 128, 1);
            case "bulk" -> send(job, topic, 8, 128);
            case "wake" -> wake(job, topic);
            case "read" -> {
                send(job.untimed(), topic, 8, 128);
                for (Job pass : List.of(job.untimed(), job.untimed(), job)) read(pass, topic);
            }
            default -> throw new IllegalArgumentException("no workload " + job.workload());
        }
    }

    static Topic createTopic(Job job) throws Exception {
        String name = job.name();
        producer.createTopic("TBW102", name, QUEUES, null);
        // RocketMQ's name server hears of a new topic a moment later.
        for (int tries = 1; ; tries++) {
            try {
                var queues = producer.fetchPublishMessageQueues(name);
                Job.expect("the queues of " + name, queues.size(), QUEUES);
                return new Topic(name, queues, job.bodies());
            } catch (MQClientException noRoute) {
                if (tries == 10 * PATIENCE_SECONDS) throw noRoute;
                Thread.sleep(100);
            }
        }
    }

    static void sendAlone(Job job, Topic topic) throws Exception {
        var latenciesNs = new long[job.count()];
        job.phase(
                latenciesNs,
                () -> {
                    for (int sent = 0; sent < job.count(); sent++) {
                        long beganNs = System.nanoTime();
                        requireSynced(producer.send(topic.message(sent)));
                        latenciesNs[sent] = System.nanoTime() - beganNs;
                    }
                },
                () -> expectStored(job, topic));
    }

    static void send(Job job, Topic topic, int inFlight, int batchMessages) throws Exception {
        var room = new Semaphore(inFlight);
        var failure = new AtomicReference<Throwable>();
        var latenciesNs = new long[(job.count() + batchMessages - 1) / batchMessages];
        job.phase(
                latenciesNs,
                () -> {
                    for (int request = 0;
                            request < latenciesNs.length && failure.get() == null;
                            request++) {
                        room.acquire();
                        int own = request, first = request * batchMessages;
                        var batch = new ArrayList<Message>(batchMessages);
                        for (int at = first;
                                at < Math.min(first + batchMessages, job.count());
                                at++) batch.add(topic.message(at));
                        long beganNs = System.nanoTime();
                        var callback =
                                new SendCallback() {
                                    public void onSuccess(SendResult result) {
                                        latenciesNs[own] = System.nanoTime() - beganNs;
                                        try {
                                            requireSynced(result);
                                            room.release();
                                        } catch (IllegalStateException unsynced) {
                                            onException(unsynced);
                                        }
                                    }

                                    public void onException(Throwable error) {
                                        failure.set(error);
                                        room.release();
                                    }
                                };
                        if (batchMessages == 1) producer.send(batch.get(0), callback);
                        else producer.send(batch, callback);
                    }
                    room.acquire(inFlight);
                },
                () -> {
                    if (failure.get() != null)
                        throw new IllegalStateException("a send failed", failure.get());
                    expectStored(job, topic);
                });
    }

    static void read(Job job, Topic topic) throws Exception {
        var seen = new BitSet();
        var missing = new CountDownLatch(job.count());
        var joined = new CountDownLatch(1);
        var go = new CompletableFuture<Void>();
        var consumer =
                consumer(
                        topic,
                        messages -> {
                            joined.countDown();
                            go.join();
                            synchronized (seen) {
                                for (MessageExt message : messages) {
                                    int place =
                                            (int) message.getQueueOffset() * QUEUES
                                                    + message.getQueueId();
                                    if (seen.get(place)
                                            || message.getBody().length != job.sizeBytes())
                                        continue;
                                    seen.set(place);
                                    missing.countDown();
                                }
                            }
                        });
        // The client waits a second before it takes its queues, so the clock starts at the first
        // delivery.
        consumer.start();
        joined.await(PATIENCE_SECONDS, TimeUnit.SECONDS);
        job.phase(
                null,
                () -> {
                    go.complete(null);
                    missing.await(PATIENCE_SECONDS, TimeUnit.SECONDS);
                },
                () ->
                        Job.expect(
                                "the push consumer",
                                job.count() - missing.getCount(),
                                job.count()));
    }

    /**
     * Times each send until a push consumer, which has nothing else to do, is handed its message.
     */
    static void wake(Job job, Topic topic) throws Exception {
        var arrivalsNs = new LinkedBlockingQueue<Long>();
        var consumer =
                consumer(
                        topic,
                        messages -> messages.forEach(each -> arrivalsNs.add(System.nanoTime())));
        consumer.start();
        var latenciesNs = new long[job.count()];
        // One message through each queue shows that the consumer is waiting on all of them.
        for (int sent = 0; sent < QUEUES; sent++) passOne(topic, sent, arrivalsNs);
        job.phase(
                latenciesNs,
                () -> {
                    for (int sent = 0; sent < job.count(); sent++)
                        latenciesNs[sent] = passOne(topic, sent, arrivalsNs);
                },
                () -> Job.expect("repeated deliveries", arrivalsNs.size(), 0));
    }

    static long passOne(Topic topic, int number, BlockingQueue<Long> arrivalsNs) throws Exception {
        long beganNs = System.nanoTime();
        requireSynced(producer.send(topic.message(number), topic.queues.get(number % QUEUES)));
        Long arrivedNs = arrivalsNs.poll(PATIENCE_SECONDS, TimeUnit.SECONDS);
        if (arrivedNs == null)
            throw new IllegalStateException("message " + number + " never arrived");
        return arrivedNs - beganNs;
    }

    /** The only member of a new group, not yet started. It is left idle, as stopping is slow. */
    static DefaultMQPushConsumer consumer(Topic topic, Consumer<List<MessageExt>> handler)
            throws Exception {
        var consumer = new DefaultMQPushConsumer("bench-" + ++groups);
        consumer.setNamesrvAddr(address);
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.setConsumeMessageBatchMaxSize(32);
        consumer.subscribe(topic.name, "*");
        consumer.registerMessageListener(
                (MessageListenerConcurrently)
                        (messages, context) -> {
                            handler.accept(messages);
                            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
                        });
        return consumer;
    }

    static void requireSynced(SendResult result) {
        if (result.getSendStatus() != SendStatus.SEND_OK)
            throw new IllegalStateException("not synced: " + result);
    }

    /** RocketMQ indexes a message after it has confirmed it, so its count may take a moment. */
    static void expectStored(Job job, Topic topic) throws Exception {
        long stored = 0;
        for (int tries = 0; stored < job.count() && tries < 10 * PATIENCE_SECONDS; tries++) {
            if (tries > 0) Thread.sleep(100);
            stored = 0;
            for (MessageQueue queue : topic.queues) stored += producer.maxOffset(queue);
        }
        Job.expect("the topic after " + job.workload(), stored, job.count());
    }
}
