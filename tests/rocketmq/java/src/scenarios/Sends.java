package scenarios;

import static scenarios.Messages.bodies;
import static scenarios.Messages.body;
import static scenarios.Messages.message;
import static scenarios.Messages.numbered;
import static scenarios.Messages.sorted;

import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.MessageQueueSelector;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.UtilAll;
import org.apache.rocketmq.common.compression.CompressionType;
import org.apache.rocketmq.common.compression.CompressorFactory;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

import java.net.InetSocketAddress;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.TreeMap;
import java.util.TreeSet;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.function.Function;
import java.util.stream.Collectors;
import java.util.stream.LongStream;

/** Every way to send, and what is stored. */
final class Sends {
    static final Map<String, Scenario.Script> ALL =
            Map.of(
                    "send-sync", Sends::sync,
                    "send-async", Sends::async,
                    "send-one-way", Sends::oneWay,
                    "send-selector", Sends::selector,
                    "send-batch", Sends::batch,
                    "send-compressed", Sends::compressed,
                    "send-limits", Sends::limits,
                    "send-twice", Sends::twice,
                    "first-use", Sends::firstUse);

    private static final int BODY_BYTES_MAX = 4 << 20;

    private Sends() {}

    private static void sync(Scenario s) throws Exception {
        MessageQueue queue = s.createTopic(4).get(2);
        Message sent = message(s.name, "paid", "order 7 paid ✓");
        sent.setKeys(List.of("order-7", "customer-12"));
        sent.setFlag(-42);
        sent.putUserProperty("region", "华东 = east");
        long beforeMs = System.currentTimeMillis();
        SendResult result = s.producer().send(sent, queue);
        long afterMs = System.currentTimeMillis();
        s.expect("status", SendStatus.SEND_OK, result.getSendStatus());
        s.expect("offset", 0L, result.getQueueOffset());
        s.same("reply names the queue", queue, result.getMessageQueue());
        s.expect("region", "DefaultRegion", result.getRegionId());

        MessageExt got = s.listen().take(1).get(0);
        s.same("body is kept", body(sent), body(got));
        s.same("id is kept", result.getMsgId(), got.getMsgId());
        s.same("offset id is the reply's", result.getOffsetMsgId(), Messages.offsetId(got));
        s.same("checksum is the body's", UtilAll.crc32(got.getBody()), got.getBodyCRC());
        s.expect(
                "place",
                "send-sync 2 0",
                got.getTopic() + " " + got.getQueueId() + " " + got.getQueueOffset());
        s.expect("tag", "paid", got.getTags());
        s.expect("keys", "order-7 customer-12", got.getKeys());
        s.expect("flag", -42, got.getFlag());
        s.same("property is kept", "华东 = east", got.getUserProperty("region"));
        s.expect("system flag", 0, got.getSysFlag());
        s.expect("reconsume times", 0, got.getReconsumeTimes());
        s.expect(
                "times are in order",
                true,
                beforeMs <= got.getBornTimestamp()
                        && got.getBornTimestamp() <= got.getStoreTimestamp()
                        && got.getStoreTimestamp() <= afterMs);
        var born = (InetSocketAddress) got.getBornHost();
        s.expect(
                "born host is the producer's socket",
                true,
                born.getAddress().isLoopbackAddress()
                        && born.getPort() != 0
                        && !born.equals(got.getStoreHost()));
        s.observe("property names", new TreeSet<>(got.getProperties().keySet()));
    }

    private static void async(Scenario s) throws Exception {
        s.createTopic(4);
        List<CompletableFuture<SendResult>> replies = new ArrayList<>();
        for (String text : numbered(0, 300)) {
            CompletableFuture<SendResult> reply = new CompletableFuture<>();
            replies.add(reply);
            s.producer()
                    .send(
                            message(s.name, text),
                            new SendCallback() {
                                @Override
                                public void onSuccess(SendResult result) {
                                    reply.complete(result);
                                }

                                @Override
                                public void onException(Throwable error) {
                                    reply.completeExceptionally(error);
                                }
                            });
        }
        Map<String, String> promised = new TreeMap<>();
        for (CompletableFuture<SendResult> reply : replies) {
            SendResult result = Waiting.result(reply);
            promised.put(
                    result.getMsgId(),
                    result.getMessageQueue().getQueueId() + "/" + result.getQueueOffset());
        }
        List<MessageExt> stored = s.read(s.name, 300);
        s.expect("bodies", numbered(0, 300), sorted(bodies(stored)));
        s.same(
                "each is where its reply said",
                promised,
                stored.stream()
                        .collect(
                                Collectors.toMap(
                                        MessageExt::getMsgId,
                                        each -> each.getQueueId() + "/" + each.getQueueOffset())));
    }

    private static void oneWay(Scenario s) throws Exception {
        s.createTopic(2);
        for (String text : numbered(0, 50)) {
            s.producer().sendOneway(message(s.name, text));
        }
        s.expect("bodies", numbered(0, 50), sorted(bodies(s.read(s.name, 50))));
    }

    private static void selector(Scenario s) throws Exception {
        s.createTopic(3);
        MessageQueueSelector byNumber = (queues, message, key) -> queues.get((int) key % 3);
        for (int number = 0; number < 7; number++) {
            s.producer().send(message(s.name, "" + number), byNumber, number);
        }
        s.expect(
                "queue/offset/body",
                List.of("0/0/0", "0/1/3", "0/2/6", "1/0/1", "1/1/4", "2/0/2", "2/1/5"),
                s.read(s.name, 7).stream()
                        .map(
                                each ->
                                        each.getQueueId()
                                                + "/"
                                                + each.getQueueOffset()
                                                + "/"
                                                + body(each))
                        .toList());
    }

    private static void batch(Scenario s) throws Exception {
        MessageQueue queue = s.createTopic(2).get(1);
        s.send(List.of(queue), numbered(0, 1));
        List<Message> batch = new ArrayList<>();
        for (String text : numbered(1, 101)) {
            Message each = message(s.name, "tag-" + text, text);
            each.setKeys("key-" + text);
            each.setFlag(Integer.parseInt(text));
            each.putUserProperty("number", text);
            batch.add(each);
        }
        SendResult result = s.producer().send(batch, queue);
        s.expect("first offset", 1L, result.getQueueOffset());
        List<MessageExt> stored = s.read(s.name, 101).subList(1, 101);
        Function<Message, String> fields =
                each ->
                        String.join(
                                " ",
                                body(each),
                                each.getTags(),
                                each.getKeys(),
                                "" + each.getFlag(),
                                each.getUserProperty("number"));
        s.expect(
                "fields",
                batch.stream().map(fields).toList(),
                stored.stream().map(fields).toList());
        s.expect(
                "offsets",
                LongStream.range(1, 101).boxed().toList(),
                stored.stream().map(MessageExt::getQueueOffset).toList());
        s.same(
                "ids are kept",
                result.getMsgId(),
                stored.stream().map(MessageExt::getMsgId).collect(Collectors.joining(",")));
        s.same(
                "offset ids are the reply's",
                result.getOffsetMsgId(),
                stored.stream().map(Messages::offsetId).collect(Collectors.joining(",")));
    }

    private static void compressed(Scenario s) throws Exception {
        s.createTopic(1);
        String text = "a line that repeats\n".repeat(5000);
        var codecs = List.of(CompressionType.ZLIB, CompressionType.LZ4, CompressionType.ZSTD);
        for (CompressionType codec : codecs) {
            compressing(s, codec).send(message(s.name, codec.name(), text));
        }
        List<MessageExt> got = s.listen().take(3);
        s.expect(
                "codecs",
                codecs.toString(),
                got.stream().map(Message::getTags).toList().toString());
        for (MessageExt each : got) {
            s.same(each.getTags() + " body is kept", text, body(each));
            s.expect(each.getTags() + " travels compressed", true, each.getStoreSize() < 5000);
            s.observe(
                    each.getTags() + " codec bits", Integer.toHexString(each.getSysFlag() & 0x700));
        }
    }

    /**
     * An older producer takes its codec from a system property alone, which would reach every
     * scenario, so this sets the fields that the property would.
     */
    static DefaultMQProducer compressing(Scenario s, CompressionType codec) throws Exception {
        DefaultMQProducer producer = new DefaultMQProducer(s.name + "-" + codec);
        Map<String, Object> values =
                Map.of("compressType", codec, "compressor", CompressorFactory.getCompressor(codec));
        for (Object owner : List.of(producer, producer.getDefaultMQProducerImpl())) {
            for (var field : owner.getClass().getDeclaredFields()) {
                if (values.containsKey(field.getName())) {
                    field.setAccessible(true);
                    field.set(owner, values.get(field.getName()));
                }
            }
        }
        return s.start(producer);
    }

    private static void limits(Scenario s) throws Exception {
        MessageQueue queue = s.createTopic(1).get(0);
        s.producer().setMaxMessageSize(2 * BODY_BYTES_MAX);
        s.producer().setCompressMsgBodyOverHowmuch(Integer.MAX_VALUE);
        byte[] largest = new byte[BODY_BYTES_MAX];
        new Random(1).nextBytes(largest);
        Function<Message, Callable<?>> sending = message -> () -> s.producer().send(message, queue);
        s.expect(
                "reply to 4 MiB",
                0,
                Scenario.replyCode(sending.apply(new Message(s.name, largest))));
        s.expect(
                "reply to a byte more",
                13,
                Scenario.replyCode(
                        sending.apply(new Message(s.name, new byte[BODY_BYTES_MAX + 1]))));
        s.expect(
                "largest body is kept",
                true,
                Arrays.equals(largest, s.read(s.name, 1).get(0).getBody()));

        Function<Integer, Message> withProperty =
                bytes -> {
                    Message message = message(s.name, "wordy");
                    message.putUserProperty("note", "x".repeat(bytes));
                    return message;
                };
        for (int bytes : List.of(30_000, 32_000, 40_000)) {
            int reply = Scenario.replyCode(sending.apply(withProperty.apply(bytes)));
            s.promise(
                    "reply to a property of " + bytes + " bytes", bytes <= 30_000 ? 0 : 13, reply);
        }
    }

    /** The client gives a message object its id once, so the second send repeats the id. */
    private static void twice(Scenario s) throws Exception {
        s.createTopic(1);
        Message message = message(s.name, "again");
        String firstId = s.producer().send(message).getMsgId();
        s.same("id repeats", firstId, s.producer().send(message).getMsgId());
        s.expect("bodies", List.of("again", "again"), bodies(s.read(s.name, 2)));
    }

    private static void firstUse(Scenario s) throws Exception {
        s.expect(
                "reply to a lookup",
                17,
                Scenario.replyCode(() -> s.producer().fetchPublishMessageQueues(s.name + "-4")));
        for (int asked : List.of(4, 2, 16)) {
            String topic = s.name + "-" + asked;
            s.producer().setDefaultTopicQueueNums(asked);
            s.producer().send(message(topic, "first"));
            s.expect("queues when asked for " + asked, Math.min(asked, 8), s.queues(topic).size());
            s.expect("bodies in " + topic, List.of("first"), bodies(s.read(topic, 1)));
        }
    }
}
