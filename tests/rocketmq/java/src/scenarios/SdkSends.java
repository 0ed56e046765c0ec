package scenarios;

import static scenarios.Sdk.drain;
import static scenarios.Sdk.outcome;
import static scenarios.Sdk.take;

import org.apache.rocketmq.client.apis.message.MessageView;
import org.apache.rocketmq.client.apis.producer.TransactionResolution;
import org.apache.rocketmq.common.message.MessageExt;

import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Random;
import java.util.TreeMap;
import java.util.concurrent.atomic.AtomicInteger;

/** What the gRPC SDK's producer can send. */
final class SdkSends {
    static final Map<String, Scenario.Script> ALL =
            Map.of(
                    "sdk-fields", SdkSends::fields,
                    "sdk-limits", SdkSends::limits,
                    "sdk-crossing", SdkSends::crossing,
                    "sdk-delay", SdkSends::delay,
                    "sdk-priority", SdkSends::priority,
                    "sdk-transactions", SdkSends::transactions);

    private SdkSends() {}

    /** The producer uses TLS, as by default, and the consumer does not. */
    private static void fields(Scenario s) throws Exception {
        Sdk sdk = new Sdk(s, "NORMAL");
        long before = System.currentTimeMillis();
        var message = sdk.message("paid").setTag("t").setKeys("k1", "k2");
        var receipt = sdk.send(message.addProperty("region", "华东"));
        sdk.configuration.enableSsl(false);
        MessageView got = take(sdk.simple(sdk.group("", false)), 1).get(0);
        s.same("id", receipt.getMessageId(), got.getMessageId());
        s.expect("body", "paid", Sdk.body(got));
        s.expect("topic", s.name, got.getTopic());
        s.expect("tag", Optional.of("t"), got.getTag());
        s.expect("keys", List.of("k1", "k2"), Messages.sorted(got.getKeys()));
        s.promise("properties", Map.of("region", "华东"), new TreeMap<>(got.getProperties()));
        s.expect("attempt", 1, got.getDeliveryAttempt());
        s.expect("message group", Optional.empty(), got.getMessageGroup());
        s.expect("delivery time", Optional.empty(), got.getDeliveryTimestamp());
        s.expect("priority", Optional.empty(), got.getPriority());
        s.expect("born since the send began", true, got.getBornTimestamp() >= before);
        s.expect("has a born host", true, !got.getBornHost().isEmpty());
    }

    private static void limits(Scenario s) throws Exception {
        Sdk sdk = new Sdk(s, "NORMAL");
        byte[] largest = new byte[4 << 20];
        new Random(1).nextBytes(largest);
        var refused =
                Map.of(
                        "a body over 4 MiB", sdk.message("m").setBody(new byte[largest.length + 1]),
                        "a reserved property", sdk.message("m").addProperty("TAGS", "x"),
                        "17 KiB of properties",
                                sdk.message("m").addProperty("p", "x".repeat(17 << 10)),
                        "a control character", sdk.message("m").setKeys("a\u0001b"),
                        "a message group", sdk.message("m").setMessageGroup("g"),
                        "an unknown topic", sdk.message("m").setTopic("sdk-absent"));
        for (var each : new TreeMap<>(refused).entrySet()) {
            String outcome = outcome(() -> sdk.send(each.getValue()));
            s.observe("reply to " + each.getKey(), outcome);
            s.expect(each.getKey() + " is stored", false, outcome.equals("OK"));
        }
        sdk.send(sdk.message("m").setBody(largest));
        MessageView got = take(sdk.simple(sdk.group("", false)), 1).get(0);
        s.expect("4 MiB come back", true, got.getBody().equals(ByteBuffer.wrap(largest)));
    }

    /** The classic producer compresses a body of this size. */
    private static void crossing(Scenario s) throws Exception {
        Sdk sdk = new Sdk(s, "NORMAL", 1);
        var message = sdk.message("from the SDK").setTag("t").setKeys("k1", "k2");
        var receipt = sdk.send(message.addProperty("region", "华东"));
        MessageExt classic = s.read(s.name, 1).get(0);
        s.same("id in the classic client", receipt.getMessageId().toString(), classic.getMsgId());
        s.expect(
                "in the classic client",
                List.of("from the SDK", "t", "k1 k2", "华东"),
                List.of(
                        Messages.body(classic),
                        classic.getTags(),
                        classic.getKeys(),
                        classic.getUserProperty("region")));

        String text = "from the classic client ".repeat(400);
        var back = Messages.message(s.name, "u", text);
        back.setKeys(List.of("k3", "k4"));
        back.putUserProperty("region", "eu");
        String id = s.producer().send(back).getMsgId();
        MessageView got = take(sdk.simple(sdk.group("", false)), 2).get(1);
        s.same("id in the SDK", id, got.getMessageId().toString());
        s.promise("the compressed body arrives plain", true, text.equals(Sdk.body(got)));
        s.expect(
                "in the SDK",
                List.of("u", List.of("k3", "k4"), "eu"),
                List.of(
                        got.getTag().orElseThrow(),
                        Messages.sorted(got.getKeys()),
                        got.getProperties().get("region")));
    }

    private static void delay(Scenario s) throws Exception {
        Sdk sdk = new Sdk(s, "DELAY");
        var consumer = sdk.simple(sdk.group("", false));
        var producer = sdk.producer();
        long due = System.currentTimeMillis() + 20_000;
        var recalled = sdk.send(sdk.message("recalled").setDeliveryTimestamp(due));
        var recall = producer.recallMessage(s.name, recalled.getRecallHandle());
        s.same("the recalled id", recalled.getMessageId(), recall.getMessageId());
        var kept = sdk.send(sdk.message("kept").setDeliveryTimestamp(due + 1000));
        MessageView got = take(consumer, 1).get(0);
        s.expect("the first to come", "kept", Sdk.body(got));
        s.expect("is early", false, System.currentTimeMillis() < due + 1000);
        s.same("its delivery time", Optional.of(due + 1000), got.getDeliveryTimestamp());
        String late = outcome(() -> producer.recallMessage(s.name, kept.getRecallHandle()));
        s.promise("reply to a late recall", "40000", late);
        var distant = sdk.message("m").setDeliveryTimestamp(due + 48 * 3_600_000L);
        s.promise("reply to a delay of 2 days", "OK", outcome(() -> sdk.send(distant)));
    }

    private static void priority(Scenario s) throws Exception {
        Sdk sdk = new Sdk(s, "PRIORITY");
        for (int priority : new int[] {1, 0, 50, 2}) {
            sdk.send(sdk.message("m").setPriority(priority));
        }
        var consumer = sdk.simple(sdk.group("", false));
        List<Integer> order = new ArrayList<>();
        while (order.size() < 4) {
            consumer.receive(1, Sdk.INVISIBLE)
                    .forEach(each -> order.add(each.getPriority().orElseThrow()));
        }
        s.promise("order", List.of(50, 2, 1, 0), order);
    }

    private static void transactions(Scenario s) throws Exception {
        Sdk sdk = new Sdk(s, "TRANSACTION");
        AtomicInteger checks = new AtomicInteger();
        var producer =
                sdk.newProducer()
                        .setTransactionChecker(
                                half ->
                                        switch (Sdk.body(half)) {
                                            case "checked" ->
                                                    checks.incrementAndGet() < 2
                                                            ? TransactionResolution.UNKNOWN
                                                            : TransactionResolution.COMMIT;
                                            case "disowned" -> TransactionResolution.ROLLBACK;
                                            default -> TransactionResolution.UNKNOWN;
                                        })
                        .build();
        for (String body : List.of("committed", "rolled back", "disowned", "checked")) {
            var transaction = producer.beginTransaction();
            producer.send(sdk.message(body).build(), transaction);
            if (body.equals("committed")) {
                transaction.commit();
            } else if (body.equals("rolled back")) {
                transaction.rollback();
            }
        }
        var delivered = drain(sdk.simple(sdk.group("", false)), 2).stream().distinct().toList();
        s.expect("delivered", List.of("checked", "committed"), delivered);
        s.expect("an unknown outcome is asked about again", true, checks.get() >= 2);
    }
}
