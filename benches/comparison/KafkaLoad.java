import org.apache.kafka.clients.admin.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.errors.UnknownTopicOrPartitionException;
import org.apache.kafka.common.serialization.*;

import java.time.Duration;
import java.util.*;
import java.util.concurrent.*;
import java.util.concurrent.atomic.AtomicReference;
import java.util.concurrent.locks.LockSupport;
import java.util.function.LongUnaryOperator;

/**
 * Loads Kafka through its Java client: {@code KafkaLoad ADDRESS}.
 *
 * <p>The loops are those of Kafka's own performance tools, which cannot bound the sends in flight
 * and time only whole milliseconds.
 */
public class KafkaLoad {
    static final Duration POLL = Duration.ofMillis(100);
    static String address;
    static Admin admin;

    public static void main(String[] arguments) {
        address = arguments[0];
        Job.serve(() -> admin = Admin.create(settings()), KafkaLoad::run);
    }

    static void run(Job job) throws Exception {
        var topic = new NewTopic(job.name(), 1, (short) address.split(",").length);
        if (!Set.of("async", "read", "drain").contains(job.workload()))
            topic.configs(Map.of("flush.messages", "1"));
        admin.createTopics(List.of(topic)).all().get();
        var partition = new TopicPartition(job.name(), 0);
        // A new topic's leader refuses sends for a moment, and a retry would wait on the clock.
        Job.expect("a new topic", endOffset(partition), 0);
        switch (job.workload()) {
            case "lone" -> send(job, partition, 1);
            case "many" -> send(job, partition, 128);
            case "delivery" -> delivery(job, partition);
            case "read", "drain" -> {
                send(job.untimed(), partition, 0);
                read(job.untimed(), partition);
                if (job.workload().equals("read")) read(job, partition);
                else drain(job, partition);
            }
            default -> send(job, partition, 0);
        }
        admin.deleteTopics(List.of(job.name())).all().get();
    }

    /** With an {@code inFlight} of 0, the producer's own buffer is the only bound. */
    static void send(Job job, TopicPartition partition, int inFlight) throws Exception {
        var settings = settings("acks", "all");
        if (inFlight == 0) {
            settings.put("batch.size", 512 * 1024);
        } else {
            settings.put("batch.size", Math.max(16 * 1024, 2 * inFlight * job.sizeBytes()));
            settings.put("linger.ms", 0);
            // Each request costs a sync, so letting sends gather behind one request doubles the
            // rate.
            settings.put("max.in.flight.requests.per.connection", 1);
        }
        var bodies = job.bodies();
        var room = new Semaphore(inFlight);
        var failure = new AtomicReference<Exception>();
        // Reading the clock for each of millions of messages would slow the client.
        int stride = Math.max(1, job.count() / 200_000);
        var latenciesNs = new long[(job.count() + stride - 1) / stride];

        try (var producer = producer(settings, partition)) {
            job.phase(
                    latenciesNs,
                    () -> {
                        for (int sent = 0; sent < job.count(); sent++) {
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
                        Job.expect(
                                "the topic after " + job.workload(),
                                endOffset(partition),
                                job.count());
                    });
        }
    }

    /** The open loop of {@code apogee bench delivery}. */
    static void delivery(Job job, TopicPartition partition) throws Exception {
        var settings = settings("acks", "all", "batch.size", 512 * 1024, "linger.ms", 0);
        settings.put("max.in.flight.requests.per.connection", 1);
        var bodies = job.bodies();
        int warmUp = job.count() / 5;
        var latenciesNs = new long[job.count() - warmUp];
        try (var producer = producer(settings, partition);
                var consumer = reader(partition)) {
            consumer.poll(POLL);
            Job.Step work =
                    () -> {
                        long beganNs = System.nanoTime();
                        LongUnaryOperator dueNs =
                                at -> beganNs + at * 1000 / job.rate() * 1_000_000;
                        Runnable send = () -> sendWhenDue(job, producer, bodies, dueNs);
                        var sending = CompletableFuture.runAsync(send);
                        for (int next = 0; next < job.count(); ) {
                            var records = consumer.poll(POLL);
                            long nowNs = System.nanoTime();
                            if (sending.isDone()) sending.get();
                            for (var record : records) {
                                Job.expect("the reader", record.offset(), next);
                                if (next >= warmUp)
                                    latenciesNs[next - warmUp] = nowNs - dueNs.applyAsLong(next);
                                next++;
                            }
                        }
                    };
            Job.Step check = () -> Job.expect("the topic", endOffset(partition), job.count());
            job.phase(latenciesNs, work, check);
        }
    }

    static void sendWhenDue(
            Job job, Producer<byte[], byte[]> producer, byte[][] bodies, LongUnaryOperator dueNs) {
        for (int sent = 0; sent < job.count(); sent++) {
            for (long waitNs; (waitNs = dueNs.applyAsLong(sent) - System.nanoTime()) > 0; )
                LockSupport.parkNanos(waitNs);
            producer.send(new ProducerRecord<>(job.name(), bodies[sent % bodies.length]));
        }
    }

    static void read(Job job, TopicPartition partition) throws Exception {
        try (var consumer = reader(partition)) {
            job.phase(
                    null,
                    () -> {
                        for (long next = 0; next < job.count(); ) {
                            for (var record : consumer.poll(POLL))
                                Job.expect("the reader", record.offset(), next++);
                        }
                    },
                    () -> {});
        }
    }

    static void drain(Job job, TopicPartition partition) throws Exception {
        String group = job.name();
        var earliest = new ConfigEntry("share.auto.offset.reset", "earliest");
        var changes = List.of(new AlterConfigOp(earliest, AlterConfigOp.OpType.SET));
        var resource = new ConfigResource(ConfigResource.Type.GROUP, group);
        admin.incrementalAlterConfigs(Map.of(resource, changes)).all().get();
        var settings =
                settings("group.id", group, "receive.buffer.bytes", 2 << 20, "check.crcs", false);
        try (var consumer =
                new KafkaShareConsumer<>(
                        settings, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            consumer.subscribe(List.of(job.name()));
            var seen = new BitSet(job.count());
            // Joining is slow, so the clock starts at the first delivery. Each poll acks the one
            // before.
            while (seen.isEmpty())
                consumer.poll(POLL).forEach(record -> seen.set((int) record.offset()));
            var rest = job.withCount(job.count() - seen.cardinality());
            rest.phase(
                    null,
                    () -> {
                        while (!seen.get(job.count() - 1))
                            consumer.poll(POLL).forEach(record -> seen.set((int) record.offset()));
                        for (var error : consumer.commitSync().values())
                            if (error.isPresent()) throw error.get();
                    },
                    () -> {
                        Job.expect("the share consumer", seen.cardinality(), job.count());
                        var offsets =
                                admin.listShareGroupOffsets(
                                        Map.of(group, new ListShareGroupOffsetsSpec()));
                        long lag =
                                offsets.partitionsToOffsetInfo(group)
                                        .get()
                                        .get(partition)
                                        .lag()
                                        .orElseThrow();
                        Job.expect("the share group's lag", lag, 0);
                    });
        }
    }

    static Producer<byte[], byte[]> producer(Map<String, Object> settings, TopicPartition to) {
        var producer =
                new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
        producer.partitionsFor(to.topic());
        return producer;
    }

    static Consumer<byte[], byte[]> reader(TopicPartition partition) {
        var settings = settings("receive.buffer.bytes", 2 << 20, "check.crcs", false);
        settings.put("max.poll.records", 10_000);
        var consumer =
                new KafkaConsumer<>(
                        settings, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        consumer.assign(List.of(partition));
        consumer.seek(partition, 0);
        consumer.partitionsFor(partition.topic());
        return consumer;
    }

    /** A node hears of a new topic a moment after it is created. */
    static long endOffset(TopicPartition partition) throws Exception {
        while (true) {
            try {
                var offsets = admin.listOffsets(Map.of(partition, OffsetSpec.latest()));
                return offsets.partitionResult(partition).get().offset();
            } catch (ExecutionException failure) {
                if (!(failure.getCause() instanceof UnknownTopicOrPartitionException))
                    throw failure;
                Thread.sleep(10);
            }
        }
    }

    static Map<String, Object> settings(Object... pairs) {
        var settings = new HashMap<String, Object>(Map.of("bootstrap.servers", address));
        for (int at = 0; at < pairs.length; at += 2)
            settings.put((String) pairs[at], pairs[at + 1]);
        return settings;
    }
}
