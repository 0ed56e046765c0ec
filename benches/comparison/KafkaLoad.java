import org.apache.kafka.clients.admin.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.serialization.*;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.time.Duration;
import java.util.*;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicReference;

/**
 * Loads Kafka through its Java client: {@code KafkaLoad ADDRESS WORKLOAD:COUNT:BYTES...}.
 *
 * <p>The loops are those of Kafka's own performance tools, which cannot bound the sends in flight
 * and time only whole milliseconds. All workloads run twice in this one JVM, and the second round
 * is timed, in the phases that meter.py describes.
 */
public class KafkaLoad {
    static final BufferedReader INPUT = new BufferedReader(new InputStreamReader(System.in));
    static final Duration POLL = Duration.ofMillis(100);
    static String address;
    static Admin admin;

    record Job(String workload, int count, int sizeBytes, boolean timed) {
        String topic() {
            return workload + (timed ? "" : "-warm-up");
        }

        TopicPartition partition() {
            return new TopicPartition(topic(), 0);
        }
    }

    interface Work {
        void run() throws Exception;
    }

    public static void main(String[] arguments) throws Exception {
        address = arguments[0];
        admin = Admin.create(settings());
        for (boolean timed : new boolean[] {false, true}) {
            for (String argument : List.of(arguments).subList(1, arguments.length)) {
                String[] words = argument.split(":");
                int count = Integer.parseInt(words[1]), sizeBytes = Integer.parseInt(words[2]);
                // The compiler goes by calls, and lone makes the fewest.
                int warmUp = words[0].equals("lone") ? 4 * count : count / 2;
                run(new Job(words[0], timed ? count : warmUp, sizeBytes, timed));
            }
        }
        admin.close();
    }

    static void run(Job job) throws Exception {
        boolean synced = Set.of("lone", "many", "bulk", "small").contains(job.workload);
        var topic = new NewTopic(job.topic(), 1, (short) address.split(",").length);
        if (synced) topic.configs(Map.of("flush.messages", "1"));
        admin.createTopics(List.of(topic)).all().get();
        var untimed = new Job(job.workload, job.count, job.sizeBytes, false);
        switch (job.workload) {
            case "lone" -> send(job, job.partition(), 1);
            case "many" -> send(job, job.partition(), 128);
            case "read", "drain" -> {
                send(untimed, job.partition(), 0);
                read(untimed, job.partition());
                if (job.workload.equals("read")) read(job, job.partition());
                else drain(job);
            }
            default -> send(job, job.partition(), 0);
        }
        admin.deleteTopics(List.of(job.topic())).all().get();
    }

    /** With an {@code inFlight} of 0, the producer's own buffer is the only bound. */
    static void send(Job job, TopicPartition partition, int inFlight) throws Exception {
        var settings = settings("acks", "all");
        if (inFlight == 0) {
            settings.put("batch.size", 512 * 1024);
        } else {
            settings.put("batch.size", Math.max(16 * 1024, 2 * inFlight * job.sizeBytes));
            settings.put("linger.ms", 0);
            // Each request costs a sync, so letting sends gather behind one request doubles the
            // rate.
            settings.put("max.in.flight.requests.per.connection", 1);
        }
        var bodies = new byte[1024][job.sizeBytes];
        for (byte[] body : bodies) new Random().nextBytes(body);
        var room = new Semaphore(inFlight);
        var failure = new AtomicReference<Exception>();
        // Reading the clock for each of millions of messages would slow the client.
        int stride = Math.max(1, job.count / 200_000);
        var latenciesNs = new long[(job.count + stride - 1) / stride];

        try (var producer =
                new KafkaProducer<>(
                        settings, new ByteArraySerializer(), new ByteArraySerializer())) {
            producer.partitionsFor(partition.topic());
            // A new topic's leader refuses sends for a moment, and a retry would wait in the timed
            // phase.
            expect("a new topic", endOffset(partition), 0);
            phase(
                    job,
                    latenciesNs,
                    () -> {
                        for (int sent = 0; sent < job.count; sent++) {
                            if (inFlight > 0) room.acquire();
                            int sample = sent % stride == 0 ? sent / stride : -1;
                            long beganNs = sample < 0 ? 0 : System.nanoTime();
                            var record =
                                    new ProducerRecord<byte[], byte[]>(
                                            partition.topic(), bodies[sent % bodies.length]);
                            producer.send(
                                    record,
                                    (stored, error) -> {
                                        if (error != null) failure.set(error);
                                        if (sample >= 0)
                                            latenciesNs[sample] = System.nanoTime() - beganNs;
                                        if (inFlight > 0) room.release();
                                    });
                        }
                        producer.flush();
                    },
                    () -> {
                        if (failure.get() != null) throw failure.get();
                        expect("the topic after " + job.workload, endOffset(partition), job.count);
                    });
        }
    }

    static void read(Job job, TopicPartition partition) throws Exception {
        var settings =
                settings(
                        "receive.buffer.bytes",
                        2 << 20,
                        "check.crcs",
                        false,
                        "max.poll.records",
                        10_000);
        try (var consumer =
                new KafkaConsumer<>(
                        settings, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            consumer.assign(List.of(partition));
            consumer.seek(partition, 0);
            consumer.partitionsFor(partition.topic());
            phase(
                    job,
                    null,
                    () -> {
                        for (long next = 0; next < job.count; ) {
                            for (var record : consumer.poll(POLL))
                                expect("the reader", record.offset(), next++);
                        }
                    },
                    () -> {});
        }
    }

    static void drain(Job job) throws Exception {
        String group = job.topic();
        var earliest = new ConfigEntry("share.auto.offset.reset", "earliest");
        var changes = List.of(new AlterConfigOp(earliest, AlterConfigOp.OpType.SET));
        var resource = new ConfigResource(ConfigResource.Type.GROUP, group);
        admin.incrementalAlterConfigs(Map.of(resource, changes)).all().get();
        var settings =
                settings("group.id", group, "receive.buffer.bytes", 2 << 20, "check.crcs", false);
        try (var consumer =
                new KafkaShareConsumer<>(
                        settings, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            consumer.subscribe(List.of(job.topic()));
            var seen = new BitSet(job.count);
            // Joining is slow, so the clock starts at the first delivery. Each poll acks the one
            // before.
            while (seen.isEmpty())
                consumer.poll(POLL).forEach(record -> seen.set((int) record.offset()));
            var rest =
                    new Job(job.workload, job.count - seen.cardinality(), job.sizeBytes, job.timed);
            phase(
                    rest,
                    null,
                    () -> {
                        while (!seen.get(job.count - 1))
                            consumer.poll(POLL).forEach(record -> seen.set((int) record.offset()));
                        for (var error : consumer.commitSync().values())
                            if (error.isPresent()) throw error.get();
                    },
                    () -> {
                        expect("the share consumer", seen.cardinality(), job.count);
                        var offsets =
                                admin.listShareGroupOffsets(
                                        Map.of(group, new ListShareGroupOffsetsSpec()));
                        long lag =
                                offsets.partitionsToOffsetInfo(group)
                                        .get()
                                        .get(job.partition())
                                        .lag()
                                        .orElseThrow();
                        expect("the share group's lag", lag, 0);
                    });
        }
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

    static long endOffset(TopicPartition partition) throws Exception {
        return admin.listOffsets(Map.of(partition, OffsetSpec.latest()))
                .partitionResult(partition)
                .get()
                .offset();
    }

    static void expect(String what, long found, long expected) {
        if (found != expected)
            throw new IllegalStateException(what + ": expected " + expected + ", found " + found);
    }

    static Map<String, Object> settings(Object... pairs) {
        var settings = new HashMap<String, Object>(Map.of("bootstrap.servers", address));
        for (int at = 0; at < pairs.length; at += 2)
            settings.put((String) pairs[at], pairs[at + 1]);
        return settings;
    }
}
