package spring;

import static support.Broker.NAME_SERVER;
import static support.Broker.apogee;
import static support.Checks.eventually;
import static support.Checks.expect;

import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.spring.core.RocketMQTemplate;
import org.apache.rocketmq.spring.support.RocketMQHeaders;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.context.ApplicationContext;
import org.springframework.messaging.Message;
import org.springframework.messaging.support.MessageBuilder;

import spring.Listeners.Order;

import support.Checks;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.stream.Collectors;
import java.util.stream.IntStream;

/** A Spring Boot application that knows the broker only by {@code rocketmq.name-server}. */
@SpringBootApplication(proxyBeanMethods = false)
public class Main {
    private static final int TIMEOUT_MS = 30_000;

    private final ApplicationContext beans;
    private final RocketMQTemplate template;

    Main(ApplicationContext beans, RocketMQTemplate template) {
        this.beans = beans;
        this.template = template;
    }

    public static void main(String[] arguments) {
        Checks.runAndExit(() -> start().getBean(Main.class).run());
    }

    /** The topic "plain" is left for its first send to create, after its listener has started. */
    private static ApplicationContext start() throws Exception {
        apogee("topic add orderly --queues 4");
        for (String topic : "headers selected decided delayed failing requests pulled".split(" ")) {
            apogee("topic add " + topic);
        }
        return SpringApplication.run(
                Main.class,
                "--logging.level.root=error",
                "--rocketmq.name-server=" + NAME_SERVER,
                "--rocketmq.producer.group=shop",
                "--rocketmq.producer.send-message-timeout=" + TIMEOUT_MS,
                "--rocketmq.pull-consumer.group=pulled",
                "--rocketmq.pull-consumer.topic=pulled");
    }

    private void run() throws Exception {
        sendEachWay();
        headers();
        orderly();
        selectors();
        delays();
        retries();
        requests();
        transactions();
        litePull();
        List<String> plain = beans.getBean(Listeners.Plain.class).arrivals;
        eventually(
                "a concurrent listener gets each kind of send",
                List.of("async", "batch 1", "batch 2", "converted", "one-way", "sync"),
                () -> plain.stream().sorted().toList());
    }

    private void sendEachWay() throws Exception {
        template.syncSend("plain", "sync");
        template.convertAndSend("plain", "converted");
        template.sendOneWay("plain", "one-way");
        template.syncSend("plain", List.of(message("batch 1"), message("batch 2")));
        CompletableFuture<SendResult> sent = new CompletableFuture<>();
        template.asyncSend(
                "plain",
                "async",
                new SendCallback() {
                    @Override
                    public void onSuccess(SendResult result) {
                        sent.complete(result);
                    }

                    @Override
                    public void onException(Throwable error) {
                        sent.completeExceptionally(error);
                    }
                });
        expect("asyncSend is confirmed", "SEND_OK", sent.get().getSendStatus().name());
    }

    private void headers() throws Exception {
        Message<String> message =
                MessageBuilder.withPayload("body")
                        .setHeader(RocketMQHeaders.KEYS, "order-7")
                        .setHeader(RocketMQHeaders.FLAG, 42)
                        .setHeader("region", "华东")
                        .build();
        SendResult result = template.syncSend("headers:paid", message);
        List<MessageExt> arrivals = beans.getBean(Listeners.Headers.class).arrivals;
        eventually("a listener gets the whole message", 1, arrivals::size);
        MessageExt got = arrivals.get(0);
        expect(
                "headers",
                List.of(result.getMsgId(), "paid", "order-7", 42, "华东"),
                List.of(
                        got.getMsgId(),
                        got.getTags(),
                        got.getKeys(),
                        got.getFlag(),
                        got.getProperty("region")));
    }

    private void orderly() throws Exception {
        List<Order> orders =
                IntStream.range(0, 100).mapToObj(step -> new Order("c" + step % 7, step)).toList();
        orders.forEach(order -> template.syncSendOrderly("orderly", order, order.customer()));
        List<Order> arrivals = beans.getBean(Listeners.Orderly.class).arrivals;
        eventually(
                "each key's orders arrive in order",
                byCustomer(orders),
                () -> byCustomer(arrivals));
    }

    private void selectors() throws Exception {
        List<String> tags = List.of("made", "paid", "made", "paid", "sent");
        for (int amount = 0; amount < tags.size(); amount++) {
            template.convertAndSend(
                    "selected:" + tags.get(amount), "" + amount, Map.of("amount", amount));
        }
        eventually(
                "a tag selector",
                List.of("1", "3", "4"),
                () -> beans.getBean(Listeners.ByTag.class).arrivals);
        eventually(
                "an SQL selector",
                List.of("2", "4"),
                () -> beans.getBean(Listeners.BySql.class).arrivals);
    }

    private void delays() throws Exception {
        long dueMs = System.currentTimeMillis() + 3000;
        template.syncSend("delayed", message("level"), TIMEOUT_MS, 2);
        template.syncSendDelayTimeSeconds("delayed", "seconds", 3);
        template.syncSendDelayTimeMills("delayed", "milliseconds", 3000);
        template.syncSendDeliverTimeMills("delayed", "time", dueMs);
        Map<String, Long> arrivedAtMs = beans.getBean(Listeners.Delayed.class).arrivedAtMs;
        eventually(
                "delayed messages arrive",
                Set.of("level", "seconds", "milliseconds", "time"),
                arrivedAtMs::keySet);
        expect(
                "none is early",
                List.of(),
                arrivedAtMs.entrySet().stream().filter(each -> each.getValue() < dueMs).toList());
    }

    private void retries() throws Exception {
        String id = template.syncSend("failing", "poison").getMsgId();
        eventually(
                "a listener that throws makes a dead letter",
                id,
                () -> apogee("dlq ls failing --names").strip());
        expect(
                "after its retries",
                List.of(0, 1, 2),
                beans.getBean(Listeners.Failing.class).retries);
    }

    private void requests() {
        Order reply =
                template.sendAndReceive("requests", new Order("c1", 1), Order.class, TIMEOUT_MS);
        expect("sendAndReceive", new Order("c1", 2), reply);
    }

    private void transactions() throws Exception {
        for (String text : List.of("ROLLBACK", "COMMIT", "UNKNOWN ROLLBACK", "UNKNOWN COMMIT")) {
            template.sendMessageInTransaction("decided", message(text), null);
        }
        Set<String> checked = beans.getBean(Listeners.Teller.class).checked;
        eventually(
                "open transactions are checked",
                true,
                () -> checked.containsAll(Set.of("UNKNOWN ROLLBACK", "UNKNOWN COMMIT")));
        eventually("and settled", "", () -> apogee("transaction ls --names"));
        template.syncSend("decided", "last");
        eventually(
                "only committed ones arrive",
                List.of("COMMIT", "UNKNOWN COMMIT", "last"),
                () -> beans.getBean(Listeners.Decided.class).arrivals);
    }

    private void litePull() throws Exception {
        List<String> texts = IntStream.range(0, 25).mapToObj(String::valueOf).toList();
        texts.forEach(text -> template.syncSend("pulled", text));
        List<String> received = new ArrayList<>();
        eventually(
                "receive",
                texts,
                () -> {
                    received.addAll(template.receive(String.class));
                    return received;
                });
    }

    private static Message<String> message(String text) {
        return MessageBuilder.withPayload(text).build();
    }

    private static Map<String, List<Order>> byCustomer(List<Order> orders) {
        return orders.stream().collect(Collectors.groupingBy(Order::customer));
    }
}
