package scenarios;

import static scenarios.Messages.numbered;
import static scenarios.Sdk.outcome;
import static scenarios.Sdk.take;
import static scenarios.Waiting.await;

import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;

/** FIFO topics and groups under the gRPC SDK. A body's first letter is its message group. */
final class SdkOrder {
    static final Map<String, Scenario.Script> ALL =
            Map.of(
                    "sdk-fifo", SdkOrder::fifo,
                    "sdk-fifo-failure", SdkOrder::failure,
                    "sdk-fifo-slow-group", SdkOrder::slowGroup,
                    "sdk-fifo-simple", SdkOrder::simple);

    private static final List<String> KEYS = List.of("a", "b", "c", "d", "e");

    private SdkOrder() {}

    private static void send(Sdk sdk, String... bodies) throws Exception {
        for (String body : bodies) {
            sdk.send(sdk.message(body).setMessageGroup(body.substring(0, 1)));
        }
    }

    private static List<String> numbersOf(String key, List<String> bodies) {
        var own = bodies.stream().filter(body -> body.startsWith(key));
        return own.map(body -> body.substring(1)).toList();
    }

    private static void fifo(Scenario s) throws Exception {
        Sdk sdk = new Sdk(s, "FIFO");
        String group = sdk.group("", true);
        List<String> handled = new CopyOnWriteArrayList<>();
        for (int member = 0; member < 2; member++) {
            sdk.push(group, message -> handled.add(Sdk.body(message)));
        }
        for (String number : numbered(0, 40)) {
            for (String key : KEYS) {
                send(sdk, key + number);
            }
        }
        await("every message", () -> handled.size() >= 40 * KEYS.size());
        KEYS.forEach(key -> s.expect("order of " + key, numbered(0, 40), numbersOf(key, handled)));
    }

    private static void failure(Scenario s) throws Exception {
        Sdk sdk = new Sdk(s, "FIFO");
        String group = sdk.group("", true);
        send(sdk, "a1", "a2", "a3", "a4");
        List<String> handled = new CopyOnWriteArrayList<>();
        sdk.push(group, each -> handled.add(Sdk.body(each)) && !Sdk.body(each).equals("a2"));
        await("the last message", () -> handled.contains("a4"));
        s.expect("handled", List.of("a1", "a2", "a2", "a2", "a3", "a4"), handled);
        s.expect("dead letters", List.of("a2"), Messages.bodies(s.read("%DLQ%" + group, 1)));
    }

    private static void slowGroup(Scenario s) throws Exception {
        Sdk sdk = new Sdk(s, "FIFO", 1);
        send(sdk, "a1", "a2", "b1", "b2");
        CountDownLatch began = new CountDownLatch(1);
        CountDownLatch others = new CountDownLatch(2);
        sdk.push(
                sdk.group("", true),
                message -> {
                    began.countDown();
                    if (Sdk.body(message).startsWith("a")) {
                        new CountDownLatch(1).await();
                    }
                    others.countDown();
                    return true;
                });
        await("the first delivery", () -> began.getCount() == 0);
        long patienceSeconds = s.onApogee ? Waiting.DEADLINE.toSeconds() : 15;
        boolean passed = others.await(patienceSeconds, TimeUnit.SECONDS);
        s.promise("another group passes one that hangs", true, passed);
    }

    private static void simple(Scenario s) throws Exception {
        Sdk sdk = new Sdk(s, "FIFO");
        send(sdk, "a1", "a2");
        var consumer = sdk.simple(sdk.group("", true));
        var batch = take(consumer, 1);
        s.expect("one batch", List.of("a1", "a2"), Sdk.bodies(batch));
        s.expect("message group", Optional.of("a"), batch.get(0).getMessageGroup());
        send(sdk, "a3");
        s.expect("while it is out", List.of(), consumer.receive(32, Sdk.INVISIBLE));
        for (var message : batch) {
            consumer.ack(message);
        }
        s.expect("once it is acked", List.of("a3"), Sdk.bodies(take(consumer, 1)));

        var unordered = sdk.simple(sdk.group("-unordered", false));
        s.promise("a group that is not FIFO gets", List.of("a1"), Sdk.drain(unordered, 1));
    }

    /** The broker is killed and started again between two halves of each message group. */
    static void restart(Scenario s) throws Exception {
        Sdk sdk = new Sdk(s, "FIFO");
        List<String> handled = new CopyOnWriteArrayList<>();
        sdk.push(sdk.group("", true), message -> handled.add(Sdk.body(message)));
        for (String number : numbered(0, 20)) {
            if (number.equals("0010")) {
                await("the first half", () -> handled.size() >= 10 * KEYS.size());
                s.ask("restart");
            }
            for (String key : KEYS) {
                var message = sdk.message(key + number).setMessageGroup(key);
                await("a confirmed send", () -> outcome(() -> sdk.send(message)).equals("OK"));
            }
        }
        await("every message", () -> handled.stream().distinct().count() == 20 * KEYS.size());
        for (String key : KEYS) {
            s.expect("order of " + key, numbered(0, 20), numbersOf(key, handled));
        }
    }
}
