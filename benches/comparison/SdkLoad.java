import org.apache.rocketmq.client.apis.*;
import org.apache.rocketmq.client.apis.consumer.*;
import org.apache.rocketmq.client.apis.message.*;
import org.apache.rocketmq.client.apis.producer.*;

import java.time.Duration;
import java.util.*;
import java.util.concurrent.*;
import java.util.concurrent.atomic.*;

/**
 * Loads a broker through RocketMQ's gRPC SDK: {@code SdkLoad ADDRESS}.
 *
 * <p>It does not know which broker it talks to, and keeps the SDK's defaults, TLS included, but for
 * a longer timeout. A topic and a group with the name of each job must exist.
 */
public class SdkLoad {
    static final ClientServiceProvider SDK = ClientServiceProvider.loadService();
    static final int IN_FLIGHT = 128;
    static final int MESSAGE_GROUPS = 1000;
    static final int HANDLER_MS = 10;
    static final int PATIENCE_SECONDS = 240;
    static byte[][] bodies;
    static ClientConfiguration configuration;
    static Producer producer;

    public static void main(String[] arguments) {
        Job.serve(() -> connect(arguments[0]), SdkLoad::run);
    }

    static void connect(String address) throws Exception {
        configuration =
                ClientConfiguration.newBuilder()
                        .setEndpoints(address)
                        .setRequestTimeout(Duration.ofSeconds(60))
                        .build();
        producer = SDK.newProducerBuilder().setClientConfiguration(configuration).build();
    }

    static boolean isFifo(Job job) {
        return job.workload().equals("drain-fifo");
    }

    /** A message that begins with its number. */
    static Message message(Job job, int number) {
        byte[] body = bodies[number % bodies.length];
        java.nio.ByteBuffer.wrap(body).putInt(number);
        var message = SDK.newMessageBuilder().setTopic(job.name()).setBody(body);
        if (isFifo(job)) message.setMessageGroup("g" + number % MESSAGE_GROUPS);
        return message.build();
    }

    static void run(Job job) throws Exception {
        bodies = job.bodies();
        var latenciesNs = new long[job.count()];
        switch (job.workload()) {
            case "lone" -> job.phase(latenciesNs, () -> sendAlone(job, latenciesNs), () -> {});
            case "many" -> job.phase(latenciesNs, () -> send(job, latenciesNs), () -> {});
            case "drain", "drain-fifo" -> {
                send(job, latenciesNs);
                drain(job);
            }
            default -> throw new IllegalArgumentException("no workload " + job.workload());
        }
    }

    static void sendAlone(Job job, long[] latenciesNs) throws Exception {
        for (int number = 0; number < job.count(); number++) {
            Message message = message(job, number);
            long beganNs = System.nanoTime();
            producer.send(message);
            latenciesNs[number] = System.nanoTime() - beganNs;
        }
    }

    /** A message group's next message waits for the confirmation of its last. */
    static void send(Job job, long[] latenciesNs) throws Exception {
        var room = new Semaphore(IN_FLIGHT);
        var sends = new CompletableFuture<?>[MESSAGE_GROUPS];
        for (int number = 0; number < job.count(); number++) {
            room.acquire();
            int own = number;
            if (number >= sends.length) sends[number % sends.length].get();
            Message message = message(job, number);
            long beganNs = System.nanoTime();
            sends[number % sends.length] =
                    producer.sendAsync(message)
                            .whenComplete(
                                    (receipt, failure) -> {
                                        latenciesNs[own] = System.nanoTime() - beganNs;
                                        room.release();
                                    });
        }
        for (var send : sends) if (send != null) send.get();
    }

    /** The clock runs from the first delivery until the last message has been handled. */
    static void drain(Job job) throws Exception {
        var seen = new AtomicIntegerArray(job.count());
        var missing = new CountDownLatch(job.count());
        var faults = new AtomicInteger();
        var joined = new CountDownLatch(1);
        var go = new CompletableFuture<Void>();
        MessageListener listener =
                message -> {
                    joined.countDown();
                    go.join();
                    int number = message.getBody().getInt();
                    int earlier = number - MESSAGE_GROUPS;
                    if (isFifo(job) && earlier >= 0 && seen.get(earlier) == 0)
                        faults.incrementAndGet();
                    if (isFifo(job)) pause();
                    if (seen.getAndIncrement(number) == 0) missing.countDown();
                    else faults.incrementAndGet();
                    return ConsumeResult.SUCCESS;
                };
        SDK.newPushConsumerBuilder()
                .setClientConfiguration(configuration)
                .setConsumerGroup(job.name())
                .setSubscriptionExpressions(Map.of(job.name(), FilterExpression.SUB_ALL))
                .setMessageListener(listener)
                .build();
        joined.await(PATIENCE_SECONDS, TimeUnit.SECONDS);
        job.phase(
                null,
                () -> {
                    go.complete(null);
                    missing.await(PATIENCE_SECONDS, TimeUnit.SECONDS);
                },
                () -> {
                    Job.expect("missing messages", missing.getCount(), 0);
                    Job.expect("messages repeated or out of order", faults.get(), 0);
                });
    }

    static void pause() {
        try {
            Thread.sleep(HANDLER_MS);
        } catch (InterruptedException interrupted) {
            throw new IllegalStateException(interrupted);
        }
    }
}
