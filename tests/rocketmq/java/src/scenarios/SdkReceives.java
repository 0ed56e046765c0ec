package scenarios;

import static scenarios.Messages.numbered;
import static scenarios.Messages.sorted;
import static scenarios.Sdk.drain;
import static scenarios.Sdk.outcome;
import static scenarios.Sdk.take;
import static scenarios.Waiting.await;

import org.apache.rocketmq.client.apis.consumer.FilterExpression;
import org.apache.rocketmq.client.apis.consumer.FilterExpressionType;
import org.apache.rocketmq.client.apis.consumer.SimpleConsumer;
import org.apache.rocketmq.client.apis.message.MessageView;

import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.atomic.AtomicInteger;

/** The gRPC SDK's push and simple consumers, where order does not matter. */
final class SdkReceives {
    static final Map<String, Scenario.Script> ALL =
            Map.of(
                    "sdk-push", SdkReceives::push,
                    "sdk-filters", SdkReceives::filters,
                    "sdk-retry", SdkReceives::retry,
                    "sdk-invisible", SdkReceives::invisible,
                    "sdk-slow-handler", SdkReceives::slowHandler);

    /** Longer than a push consumer's lease. */
    private static final Duration SLOW = Duration.ofSeconds(65);

    private SdkReceives() {}

    private static void push(Scenario s) throws Exception {
        Sdk sdk = new Sdk(s, "NORMAL");
        String group = sdk.group("", false);
        List<String> handled = new CopyOnWriteArrayList<>();
        var first = sdk.push(group, message -> handled.add(Sdk.body(message)));
        var second = sdk.push(group, message -> handled.add(Sdk.body(message)));
        var producer = sdk.producer();
        var sends = numbered(0, 300).stream().map(each -> sdk.message(each).build());
        for (var send : sends.map(producer::sendAsync).toList()) {
            Waiting.result(send);
        }
        await("300 messages", () -> handled.size() >= 300);
        first.close();
        second.close();
        s.expect("each is handled once", numbered(0, 300), sorted(handled));
        sdk.send("last");
        s.expect("left for the next member", List.of("last"), drain(sdk.simple(group), 1));
    }

    private static void filters(Scenario s) throws Exception {
        Sdk sdk = new Sdk(s, "NORMAL");
        sdk.send("untagged");
        sdk.send(sdk.message("paid").setTag("paid").addProperty("qty", "12"));
        sdk.send(sdk.message("sent").setTag("sent").addProperty("qty", "3"));
        sdk.send(sdk.message("lost").setTag("lost").addProperty("qty", "40"));
        var tags = sdk.simple(sdk.group("-tags", false), new FilterExpression("paid || sent"));
        s.expect("by tags", List.of("paid", "sent"), drain(tags, 2));
        var sql = sdk.simple(sdk.group("-sql", false), sql("qty > 10 AND TAGS <> 'paid'"));
        s.expect("by SQL", List.of("lost"), drain(sql, 1));
        var faulty = sdk.simple(sdk.group("-faulty", false), sql("qty != 3"));
        s.promise("reply to faulty SQL", "40010", outcome(() -> faulty.receive(1, Sdk.INVISIBLE)));
    }

    private static FilterExpression sql(String expression) {
        return new FilterExpression(expression, FilterExpressionType.SQL92);
    }

    private static void retry(Scenario s) throws Exception {
        Sdk sdk = new Sdk(s, "NORMAL");
        String group = sdk.group("", false);
        List<Integer> attempts = new CopyOnWriteArrayList<>();
        List<Long> timesMs = new CopyOnWriteArrayList<>();
        sdk.push(
                group,
                message -> {
                    attempts.add(message.getDeliveryAttempt());
                    timesMs.add(System.currentTimeMillis());
                    return false;
                });
        var receipt = sdk.send(sdk.message("poison").setTag("t").addProperty("p", "v"));
        var letter = s.read("%DLQ%" + group, 1).get(0);
        s.expect("attempts", List.of(1, 2, 3), attempts);
        s.expect("the group's back-off is kept", true, timesMs.get(2) - timesMs.get(0) >= 1990);
        s.same("the letter's id", receipt.getMessageId().toString(), letter.getMsgId());
        s.expect(
                "the letter",
                List.of("poison", "t", "v"),
                List.of(Messages.body(letter), letter.getTags(), letter.getUserProperty("p")));
    }

    private static void invisible(Scenario s) throws Exception {
        Sdk sdk = new Sdk(s, "NORMAL", 1);
        SimpleConsumer consumer = sdk.simple(sdk.group("", false));
        s.expect("an empty poll", List.of(), consumer.receive(1, Sdk.INVISIBLE));
        String brief = outcome(() -> consumer.receive(1, Duration.ofSeconds(9)));
        s.expect("reply to an invisible time of 9 s", "40011", brief);
        sdk.send("lapsing");
        sdk.send("extended");
        List<MessageView> both = take(consumer, 2);
        consumer.changeInvisibleDuration(both.get(1), Duration.ofHours(1));
        consumer.changeInvisibleDuration(both.get(0), Duration.ofSeconds(1));
        List<MessageView> again = take(consumer, 1);
        s.expect("comes again", List.of("lapsing"), Sdk.bodies(again));
        s.expect("its attempt", 2, again.get(0).getDeliveryAttempt());
        s.expect("reply to a late ack", "40013", ack(consumer, both.get(0)));
        s.expect("reply to an ack after an extension", "OK", ack(consumer, both.get(1)));
        s.expect("reply to an ack", "OK", ack(consumer, again.get(0)));
        s.expect("reply to the same ack", "OK", ack(consumer, again.get(0)));
    }

    private static String ack(SimpleConsumer consumer, MessageView message) {
        return outcome(() -> consumer.ackAsync(message).get());
    }

    private static void slowHandler(Scenario s) throws Exception {
        Sdk sdk = new Sdk(s, "NORMAL");
        AtomicInteger begun = new AtomicInteger();
        AtomicInteger ended = new AtomicInteger();
        sdk.push(
                sdk.group("", false),
                message -> {
                    begun.incrementAndGet();
                    Thread.sleep(SLOW.toMillis());
                    return ended.incrementAndGet() > 0;
                });
        sdk.send("slow");
        await("the handler's end", () -> ended.get() > 0);
        s.expect("deliveries", 1, begun.get());
    }
}
