package spring;

import static java.nio.charset.StandardCharsets.UTF_8;

import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.spring.annotation.ConsumeMode;
import org.apache.rocketmq.spring.annotation.RocketMQMessageListener;
import org.apache.rocketmq.spring.annotation.RocketMQTransactionListener;
import org.apache.rocketmq.spring.annotation.SelectorType;
import org.apache.rocketmq.spring.core.RocketMQListener;
import org.apache.rocketmq.spring.core.RocketMQLocalTransactionListener;
import org.apache.rocketmq.spring.core.RocketMQLocalTransactionState;
import org.apache.rocketmq.spring.core.RocketMQReplyListener;
import org.springframework.messaging.Message;
import org.springframework.stereotype.Component;

import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CopyOnWriteArrayList;

/** The application's beans. The starter refuses a listener that inherits a generic method. */
final class Listeners {
    record Order(String customer, int step) {}

    private Listeners() {}

    @Component
    @RocketMQMessageListener(topic = "plain", consumerGroup = "plain")
    static class Plain implements RocketMQListener<String> {
        final List<String> arrivals = new CopyOnWriteArrayList<>();

        @Override
        public void onMessage(String message) {
            arrivals.add(message);
        }
    }

    @Component
    @RocketMQMessageListener(topic = "headers", consumerGroup = "headers")
    static class Headers implements RocketMQListener<MessageExt> {
        final List<MessageExt> arrivals = new CopyOnWriteArrayList<>();

        @Override
        public void onMessage(MessageExt message) {
            arrivals.add(message);
        }
    }

    @Component
    @RocketMQMessageListener(
            topic = "orderly",
            consumerGroup = "orderly",
            consumeMode = ConsumeMode.ORDERLY)
    static class Orderly implements RocketMQListener<Order> {
        final List<Order> arrivals = new CopyOnWriteArrayList<>();

        @Override
        public void onMessage(Order message) {
            arrivals.add(message);
        }
    }

    @Component
    @RocketMQMessageListener(
            topic = "selected",
            consumerGroup = "by-tag",
            consumeMode = ConsumeMode.ORDERLY,
            selectorExpression = "paid || sent")
    static class ByTag implements RocketMQListener<String> {
        final List<String> arrivals = new CopyOnWriteArrayList<>();

        @Override
        public void onMessage(String message) {
            arrivals.add(message);
        }
    }

    @Component
    @RocketMQMessageListener(
            topic = "selected",
            consumerGroup = "by-sql",
            consumeMode = ConsumeMode.ORDERLY,
            selectorType = SelectorType.SQL92,
            selectorExpression = "amount > 1 AND TAGS <> 'paid'")
    static class BySql implements RocketMQListener<String> {
        final List<String> arrivals = new CopyOnWriteArrayList<>();

        @Override
        public void onMessage(String message) {
            arrivals.add(message);
        }
    }

    @Component
    @RocketMQMessageListener(
            topic = "decided",
            consumerGroup = "decided",
            consumeMode = ConsumeMode.ORDERLY)
    static class Decided implements RocketMQListener<String> {
        final List<String> arrivals = new CopyOnWriteArrayList<>();

        @Override
        public void onMessage(String message) {
            arrivals.add(message);
        }
    }

    @Component
    @RocketMQMessageListener(topic = "delayed", consumerGroup = "delayed")
    static class Delayed implements RocketMQListener<String> {
        final Map<String, Long> arrivedAtMs = new ConcurrentHashMap<>();

        @Override
        public void onMessage(String text) {
            arrivedAtMs.putIfAbsent(text, System.currentTimeMillis());
        }
    }

    @Component
    @RocketMQMessageListener(
            topic = "failing",
            consumerGroup = "failing",
            maxReconsumeTimes = 2,
            delayLevelWhenNextConsume = 1)
    static class Failing implements RocketMQListener<MessageExt> {
        final List<Integer> retries = new CopyOnWriteArrayList<>();

        @Override
        public void onMessage(MessageExt message) {
            retries.add(message.getReconsumeTimes());
            throw new IllegalStateException("this listener always fails");
        }
    }

    @Component
    @RocketMQMessageListener(topic = "requests", consumerGroup = "requests", replyTimeout = 30_000)
    static class Responder implements RocketMQReplyListener<Order, Order> {
        @Override
        public Order onMessage(Order order) {
            return new Order(order.customer(), order.step() + 1);
        }
    }

    /** Decides as a message's body says: first by its first word, then by its last. */
    @RocketMQTransactionListener
    static class Teller implements RocketMQLocalTransactionListener {
        final Set<String> checked = ConcurrentHashMap.newKeySet();

        @Override
        public RocketMQLocalTransactionState executeLocalTransaction(
                @SuppressWarnings("rawtypes") Message half, Object argument) {
            return RocketMQLocalTransactionState.valueOf(text(half).replaceAll(" .*", ""));
        }

        @Override
        public RocketMQLocalTransactionState checkLocalTransaction(
                @SuppressWarnings("rawtypes") Message half) {
            checked.add(text(half));
            return RocketMQLocalTransactionState.valueOf(text(half).replaceAll(".* ", ""));
        }

        private static String text(Message<?> half) {
            return new String((byte[]) half.getPayload(), UTF_8);
        }
    }
}
