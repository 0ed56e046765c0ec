import org.apache.rocketmq.client.apis.*;
import org.apache.rocketmq.client.apis.consumer.*;
import org.apache.rocketmq.client.apis.message.*;
import org.apache.rocketmq.client.apis.producer.*;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.time.Duration;
import java.util.*;
import java.util.concurrent.*;
import java.util.concurrent.atomic.*;

/**
 * Loads a broker through RocketMQ's gRPC SDK: {@code SdkLoad ADDRESS WORKLOAD:COUNT...}.
 *
 * <p>It does not know which broker it talks to, and keeps the SDK's defaults, TLS included, but for
 * a longer timeout. Each workload runs untimed first, in this one JVM, and is then timed in the
 * phases that meter.py describes. Its topics and groups must exist; rocketmq_grpc.py names them.
 */
public class SdkLoad {
    static final BufferedReader INPUT = new BufferedReader(new InputStreamReader(System.in));
    static final ClientServiceProvider SDK = ClientServiceProvider.loadService();
    static final int BODY_BYTES = 1024;
    static final int IN_FLIGHT = 128;
    static final int MESSAGE_GROUPS = 1000;
    static final int HANDLER_MS = 10;
    static final int PATIENCE_SECONDS = 240;
    static final byte[][] BODIES = new byte[1024][BODY_BYTES];
    static ClientConfiguration configuration;
    static Producer producer;

    record Job(String workload, int count, boolean timed) {
        /** Of its topic and its group. */
        String name() {
            return workload + (timed ? "" : "-warm-up");
        }

        boolean fifo() {
            return workload.equals("drain-fifo");
        }

        /** A message that begins with its number. */
        Message message(int number) {
            byte[] body = BODIES[number % BODIES.length];
            java.nio.ByteBuffer.wrap(body).putInt(number);
            var message = SDK.newMessageBuilder().setTopic(name()).setBody(body);
            return (fifo() ? message.setMessageGroup("g" + number % MESSAGE_GROUPS) : message)
                    .build();
        }
    }

    interface Work {
        void run() throws Exception;
    }

    public static void main(String[] arguments) {
        // The client's threads would keep the JVM alive, also after a failure.
        try {
            for (byte[] body : BODIES) new Random().nextBytes(body);
            configuration =
                    ClientConfiguration.newBuilder()
                            .setEndpoints(arguments[0])
                            .setRequestTimeout(Duration.ofSeconds(60))
                            .build();
            producer = SDK.newProducerBuilder().setClientConfiguration(configuration).build();
            for (boolean timed : new boolean[] {false, true}) {
                for (String argument : List.of(arguments).subList(1, arguments.length)) {
                    String[] words = argument.split(":");
                    run(new Job(words[0], Integer.parseInt(words[1]), timed));
                }
            }
            Runtime.getRuntime().halt(0);
        } catch (Exception failure) {
            failure.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
    }

    static void run(Job job) throws Exception {
        var latenciesNs = new long[job.count];
        switch (job.workload) {
            case "lone" -> phase(job, latenciesNs, () -> sendAlone(job, latenciesNs));
            case "many" -> phase(job, latenciesNs, () -> send(job, latenciesNs));
            case "drain", "drain-fifo" -> {
                send(job, latenciesNs);
                drain(job);
            }
            default -> throw new IllegalArgumentException("no workload " + job.workload);
        }
    }

    static void sendAlone(Job job, long[] latenciesNs) throws Exception {
        for (int number = 0; number < job.count; number++) {
            Message message = job.message(number);
            long beganNs = System.nanoTime();
            producer.send(message);
            latenciesNs[number] = System.nanoTime() - beganNs;
        }
    }

    /** A message group's next message waits for the confirmation of its last. */
    static void send(Job job, long[] latenciesNs) throws Exception {
        var room = new Semaphore(IN_FLIGHT);
        var sends = new CompletableFuture<?>[MESSAGE_GROUPS];
        for (int number = 0; number < job.count; number++) {
            room.acquire();
            int own = number;
            if (number >= sends.length) sends[number % sends.length].get();
            Message message = job.message(number);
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
        var seen = new AtomicIntegerArray(job.count);
        var missing = new CountDownLatch(job.count);
        var faults = new AtomicInteger();
        var joined = new CountDownLatch(1);
        var go = new CompletableFuture<Void>();
        MessageListener listener =
                message -> {
                    joined.countDown();
                    go.join();
                    int number = message.getBody().getInt();
                    int earlier = number - MESSAGE_GROUPS;
                    if (job.fifo() && earlier >= 0 && seen.get(earlier) == 0)
                        faults.incrementAndGet();
                    if (job.fifo()) pause();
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
        phase(
                job,
                null,
                () -> {
                    go.complete(null);
                    missing.await(PATIENCE_SECONDS, TimeUnit.SECONDS);
                });
        if (missing.getCount() > 0 || faults.get() > 0)
            throw new IllegalStateException(
                    missing.getCount() + " missing, " + faults + " repeated or out of order");
    }

    static void pause() {
        try {
            Thread.sleep(HANDLER_MS);
        } catch (InterruptedException interrupted) {
            throw new IllegalStateException(interrupted);
        }
    }

    /** Does the work. If the job is timed, prints its figures. */
    static void phase(Job job, long[] latenciesNs, Work work) throws Exception {
        if (job.timed) edge("start");
        long beganNs = System.nanoTime();
        work.run();
        double seconds = (System.nanoTime() - beganNs) / 1e9;
        if (!job.timed) return;
        edge("end");
        String sends = "\"sent_bytes\": 0";
        if (latenciesNs != null) {
            Arrays.sort(latenciesNs);
            sends =
                    String.format(
                            Locale.ROOT,
                            "\"sent_bytes\": %d, \"median_us\": %f, \"p99_us\": %f",
                            (long) job.count * BODY_BYTES,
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
}
