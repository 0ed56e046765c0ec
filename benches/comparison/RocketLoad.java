import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.*;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.*;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.*;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.*;
import java.util.concurrent.*;
import java.util.concurrent.atomic.AtomicReference;
import java.util.function.Consumer;

/**
 * Loads a broker through RocketMQ's Remoting client: {@code RocketLoad ADDRESS
 * WORKLOAD:COUNT:BYTES...}.
 *
 * <p>It does not know which broker it talks to. Each workload runs untimed first, in this one JVM,
 * and is then timed in the phases that meter.py describes.
 */
@SuppressWarnings("deprecation")
public class RocketLoad {
    static final BufferedReader INPUT = new BufferedReader(new InputStreamReader(System.in));
    static final int QUEUES = 8;
    static final int PATIENCE_SECONDS = 120;
    static String address;
    static DefaultMQProducer producer;
    static int groups;

    record Job(String workload, int count, int sizeBytes, boolean timed) {
        Job untimed() {
            return new Job(workload, count, sizeBytes, false);
        }
    }

    record Topic(String name, List<MessageQueue> queues, byte[][] bodies) {
        Message message(int number) {
            return new Message(name, bodies[number % bodies.length]);
        }
    }

    interface Work {
        void run() throws Exception;
    }

    public static void main(String[] arguments) {
        // The client's threads would keep the JVM alive, also after a failure.
        try {
            address = arguments[0];
            producer = new DefaultMQProducer("bench");
            producer.setNamesrvAddr(address);
            producer.setSendMsgTimeout(PATIENCE_SECONDS * 1000);
            producer.start();
            for (boolean timed : new boolean[] {false, true}) {
                for (String argument : List.of(arguments).subList(1, arguments.length)) {
                    String[] words = argument.split(":");
                    int count = Integer.parseInt(words[1]), sizeBytes = Integer.parseInt(words[2]);
                    // The compiler goes by calls, and lone makes the fewest.
                    int warmUp = words[0].equals("lone") ? 2 * count : count / 2;
                    run(new Job(words[0], timed ? count : warmUp, sizeBytes, timed));
                }
            }
            System.exit(0);
        } catch (Exception failure) {
            failure.printStackTrace();
            System.exit(1);
        }
    }

    static void run(Job job) throws Exception {
        // The untimed passes over its backlog are the warm-up of read.
        if (job.workload.equals("read") && !job.timed) return;
        Topic topic = createTopic(job);
        switch (job.workload) {
            case "lone" -> sendAlone(job, topic);
            case "many" -> send(job, topic, 128, 1);
            case "bulk" -> send(job, topic, 8, 128);
            case "wake" -> wake(job, topic);
            case "read" -> {
                send(job.untimed(), topic, 8, 128);
                for (Job pass : List.of(job.untimed(), job.untimed(), job)) read(pass, topic);
            }
            default -> throw new IllegalArgumentException("no workload " + job.workload);
        }
    }

    static Topic createTopic(Job job) throws Exception {
        String name = job.workload + (job.timed ? "" : "-warm-up");
        var bodies = new byte[1024][job.sizeBytes];
        for (byte[] body : bodies) new Random().nextBytes(body);
        producer.createTopic("TBW102", name, QUEUES, null);
        // RocketMQ's name server hears of a new topic a moment later.
        for (int tries = 1; ; tries++) {
            try {
                var queues = producer.fetchPublishMessageQueues(name);
                expect("the queues of " + name, queues.size(), QUEUES);
                return new Topic(name, queues, bodies);
            } catch (MQClientException noRoute) {
                if (tries == 10 * PATIENCE_SECONDS) throw noRoute;
                Thread.sleep(100);
            }
        }
    }

    static void sendAlone(Job job, Topic topic) throws Exception {
        var latenciesNs = new long[job.count];
        phase(
                job,
                latenciesNs,
                () -> {
                    for (int sent = 0; sent < job.count; sent++) {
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
        var latenciesNs = new long[(job.count + batchMessages - 1) / batchMessages];
        phase(
                job,
                latenciesNs,
                () -> {
                    for (int request = 0;
                            request < latenciesNs.length && failure.get() == null;
                            request++) {
                        room.acquire();
                        int own = request, first = request * batchMessages;
                        var batch = new ArrayList<Message>(batchMessages);
                        for (int at = first; at < Math.min(first + batchMessages, job.count); at++)
                            batch.add(topic.message(at));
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
        var missing = new CountDownLatch(job.count);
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
                                            || message.getBody().length != job.sizeBytes) continue;
                                    seen.set(place);
                                    missing.countDown();
                                }
                            }
                        });
        // The client waits a second before it takes its queues, so the clock starts at the first
        // delivery.
        consumer.start();
        joined.await(PATIENCE_SECONDS, TimeUnit.SECONDS);
        phase(
                job,
                null,
                () -> {
                    go.complete(null);
                    missing.await(PATIENCE_SECONDS, TimeUnit.SECONDS);
                },
                () -> expect("the push consumer", job.count - missing.getCount(), job.count));
        consumer.shutdown();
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
        var latenciesNs = new long[job.count];
        // One message through each queue shows that the consumer is waiting on all of them.
        for (int sent = 0; sent < QUEUES; sent++) passOne(topic, sent, arrivalsNs);
        phase(
                job,
                latenciesNs,
                () -> {
                    for (int sent = 0; sent < job.count; sent++)
                        latenciesNs[sent] = passOne(topic, sent, arrivalsNs);
                },
                () -> expect("repeated deliveries", arrivalsNs.size(), 0));
        consumer.shutdown();
    }

    static long passOne(Topic topic, int number, BlockingQueue<Long> arrivalsNs) throws Exception {
        long beganNs = System.nanoTime();
        requireSynced(producer.send(topic.message(number), topic.queues.get(number % QUEUES)));
        Long arrivedNs = arrivalsNs.poll(PATIENCE_SECONDS, TimeUnit.SECONDS);
        if (arrivedNs == null)
            throw new IllegalStateException("message " + number + " never arrived");
        return arrivedNs - beganNs;
    }

    /** The only member of a new group, not yet started. */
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

    /** Does the work and checks it. If the job is timed, prints its figures. */
    static void phase(Job job, long[] latenciesNs, Work work, Work check) throws Exception {
        if (job.timed) edge("start");
        long beganNs = System.nanoTime();
        work.run();
        double seconds = (System.nanoTime() - beganNs) / 1e9;
        if (job.timed) edge("end");
        check.run();
        if (!job.timed) return;
        String sends = "\"sent_bytes\": 0";
        if (latenciesNs != null) {
            Arrays.sort(latenciesNs);
            sends =
                    String.format(
                            Locale.ROOT,
                            "\"sent_bytes\": %d, \"median_us\": %f, \"p99_us\": %f",
                            (long) job.count * job.sizeBytes,
                            latenciesNs[latenciesNs.length / 2] / 1e3,
                            latenciesNs[latenciesNs.length * 99 / 100] / 1e3);
        }
        System.out.printf(
                Locale.ROOT,
                "{\"workload\": \"%s\", \"messages\": %d, \"rate\": %f, %s}%n",
                job.workload,
                job.count,
                job.count / seconds,
                sends);
    }

    static void edge(String name) throws Exception {
        System.out.println("{\"phase\": \"" + name + "\"}");
        INPUT.readLine();
    }

    static void requireSynced(SendResult result) {
        if (result.getSendStatus() != SendStatus.SEND_OK)
            throw new IllegalStateException("not synced: " + result);
    }

    /** RocketMQ indexes a message after it has confirmed it, so its count may take a moment. */
    static void expectStored(Job job, Topic topic) throws Exception {
        long stored = 0;
        for (int tries = 0; stored < job.count && tries < 10 * PATIENCE_SECONDS; tries++) {
            if (tries > 0) Thread.sleep(100);
            stored = 0;
            for (MessageQueue queue : topic.queues) stored += producer.maxOffset(queue);
        }
        expect("the topic after " + job.workload, stored, job.count);
    }

    static void expect(String what, long found, long expected) {
        if (found != expected)
            throw new IllegalStateException(what + ": expected " + expected + ", found " + found);
    }
}
