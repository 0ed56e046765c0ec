package scenarios;

import static scenarios.Messages.bodies;
import static scenarios.Waiting.await;

import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.common.message.MessageExt;

import java.util.Collection;
import java.util.HashSet;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;

/** What a push consumer's listener was given, in order of arrival. */
final class Inbox {
    /** The count is copied, because an orderly consumer hands over one object again and again. */
    record Arrival(MessageExt message, int reconsumeTimes, long atMs) {}

    private final List<Arrival> arrivals = new CopyOnWriteArrayList<>();

    void add(List<MessageExt> messages) {
        for (MessageExt each : messages) {
            arrivals.add(new Arrival(each, each.getReconsumeTimes(), System.currentTimeMillis()));
        }
    }

    MessageListenerConcurrently concurrently() {
        return (messages, context) -> {
            add(messages);
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        };
    }

    MessageListenerOrderly orderly() {
        return (messages, context) -> {
            add(messages);
            return ConsumeOrderlyStatus.SUCCESS;
        };
    }

    List<Arrival> arrivals() {
        return List.copyOf(arrivals);
    }

    List<MessageExt> messages() {
        return arrivals.stream().map(Arrival::message).toList();
    }

    List<String> texts() {
        return bodies(messages());
    }

    /** Waits for at least this many messages, and returns all. */
    List<MessageExt> take(int count) throws Exception {
        await(count + " messages", () -> arrivals.size() >= count);
        return messages();
    }

    /** Waits for a body, and returns those that came before it. */
    List<String> before(String last) throws Exception {
        await("the message " + last, () -> texts().contains(last));
        return texts().subList(0, texts().indexOf(last));
    }

    /** Waits for every one of these bodies. */
    void awaitAll(Collection<String> wanted) throws Exception {
        await(wanted.size() + " bodies", () -> new HashSet<>(texts()).containsAll(wanted));
    }
}
