package scenarios;

import static scenarios.Messages.message;
import static scenarios.Messages.numbered;
import static scenarios.Waiting.await;

import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.common.message.MessageQueue;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.function.Function;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import java.util.stream.Stream;

/** Groups whose members disagree, come and go. */
final class Groups {
    static final Map<String, Scenario.Script> ALL =
            Map.of(
                    "group-two-filters", Groups::twoFilters,
                    "group-two-topics", Groups::twoTopics,
                    "group-one-client-id", Groups::oneClientId,
                    "group-churn", Groups::churn,
                    "group-member-killed", Groups::memberKilled);

    private static final int QUEUES = 4;

    private Groups() {}

    /** How many of the consumers read each queue of a topic. */
    private static List<Long> readers(String topic, DefaultMQPushConsumer... consumers) {
        return IntStream.range(0, QUEUES)
                .mapToObj(
                        queue ->
                                Stream.of(consumers)
                                        .filter(
                                                each ->
                                                        Scenario.assigned(each, topic)
                                                                .contains(queue))
                                        .count())
                .toList();
    }

    /** A member that waits is given the reason in place of the list of members, and logs it. */
    private static void awaitTold(DefaultMQPushConsumer member, String topic, String... phrases)
            throws Exception {
        var client = member.getDefaultMQPushConsumerImpl().getmQClientFactory();
        await(
                "a reason with " + List.of(phrases),
                () -> {
                    String told =
                            String.valueOf(
                                    client.findConsumerIdList(topic, member.getConsumerGroup()));
                    return Stream.of(phrases).allMatch(told::contains);
                });
    }

    /** A rolling deploy changes the filter from A to B. */
    private static void twoFilters(Scenario s) throws Exception {
        List<MessageQueue> queues = s.createTopic(QUEUES);
        DefaultMQPushConsumer old = s.pushConsumer(s.name, s.name);
        old.subscribe(s.name, "A");
        Inbox oldInbox = s.listen(old);
        await("the first member", () -> Scenario.assigned(old, s.name).size() == QUEUES);
        DefaultMQPushConsumer next = s.pushConsumer(s.name, s.name);
        next.subscribe(s.name, "B");
        Inbox nextInbox = s.listen(next);
        s.differs(
                "queues that are read for tag A",
                2,
                QUEUES,
                () -> Scenario.assigned(old, s.name).size());
        if (s.onApogee) {
            awaitTold(next, s.name, "the tags \"A\"", "the tags \"B\"");
            sendTagged(s, queues, "A");
            oldInbox.awaitAll(numbered(0, QUEUES));
        }
        old.shutdown();
        await("the second member", () -> Scenario.assigned(next, s.name).size() == QUEUES);
        if (s.onApogee) {
            sendTagged(s, queues, "B");
            nextInbox.awaitAll(numbered(0, QUEUES));
        }
    }

    private static void sendTagged(Scenario s, List<MessageQueue> queues, String tag)
            throws Exception {
        for (MessageQueue queue : queues) {
            s.producer()
                    .send(message(s.name, tag, numbered(0, QUEUES).get(queue.getQueueId())), queue);
        }
    }

    private static void twoTopics(Scenario s) throws Exception {
        List<String> topics = List.of(s.name + "-a", s.name + "-b");
        Map<String, DefaultMQPushConsumer> members = new TreeMap<>();
        Map<String, Inbox> inboxes = new TreeMap<>();
        for (String topic : topics) {
            s.createTopic(topic, QUEUES);
            members.put(topic, s.pushConsumer(s.name, topic));
            inboxes.put(topic, s.listen(members.get(topic)));
        }
        s.differs(
                "queues that are read in each topic",
                List.of(2, 2),
                List.of(QUEUES, QUEUES),
                () ->
                        topics.stream()
                                .map(topic -> Scenario.assigned(members.get(topic), topic).size())
                                .toList());
        if (s.onApogee) {
            for (String topic : topics) {
                s.send(s.queues(topic), numbered(0, 8));
                inboxes.get(topic).awaitAll(numbered(0, 8));
            }
        }
    }

    private static void oneClientId(Scenario s) throws Exception {
        List<MessageQueue> queues = s.createTopic(QUEUES);
        DefaultMQPushConsumer first = s.pushConsumer(s.name, s.name);
        Inbox firstInbox = s.listen(first);
        await("the first member", () -> Scenario.assigned(first, s.name).size() == QUEUES);
        // With the first forgotten, its twin gets a connection of its own, as in another container.
        MQClientManager.getInstance().removeClientFactory(first.buildMQClientId());
        DefaultMQPushConsumer twin = s.pushConsumer(s.name, s.name);
        twin.setInstanceName(first.getInstanceName());
        Inbox twinInbox = s.listen(twin);
        await("the twin", () -> !Scenario.assigned(twin, s.name).isEmpty());
        s.differs(
                "readers of each queue",
                List.of(2L, 2L, 0L, 0L),
                List.of(1L, 1L, 1L, 1L),
                () -> readers(s.name, first, twin));
        if (s.onApogee) {
            awaitTold(first, s.name, "client id \"" + first.buildMQClientId());
            s.send(queues, numbered(0, 8));
            twinInbox.awaitAll(numbered(0, 8));
        }
        twin.shutdown();
        s.send(queues, numbered(8, 16));
        firstInbox.awaitAll(numbered(8, 16));
    }

    static DefaultMQPushConsumer orderlyMember(Scenario s, Inbox inbox) throws MQClientException {
        DefaultMQPushConsumer consumer = s.pushConsumer(s.name, s.name);
        consumer.setPersistConsumerOffsetInterval(500);
        consumer.registerMessageListener(inbox.orderly());
        consumer.start();
        return consumer;
    }

    /** Checks that each queue's messages came in order, whatever was repeated. */
    static void expectOrder(Scenario s, List<String> handled, int queues, int count) {
        Function<String, Integer> queueOf = text -> Integer.parseInt(text) % queues;
        s.same(
                "each queue's messages are all first seen in order",
                numbered(0, count).stream().collect(Collectors.groupingBy(queueOf)),
                handled.stream().distinct().collect(Collectors.groupingBy(queueOf)));
    }

    /** A handover may repeat what was in flight, but nothing that was committed before it. */
    static void expectNoneBelow(Scenario s, String event, List<String> handled, int committed) {
        s.expect(
                "committed messages that repeat after " + event,
                List.of(),
                handled.stream().filter(text -> Integer.parseInt(text) < committed).toList());
    }

    private static void churn(Scenario s) throws Exception {
        List<MessageQueue> queues = s.createTopic(QUEUES);
        Inbox inbox = new Inbox();
        DefaultMQPushConsumer first = orderlyMember(s, inbox);
        s.send(queues, numbered(0, 40));
        s.awaitCommitted(s.name, queues);
        int handled = inbox.texts().size();

        DefaultMQPushConsumer second = orderlyMember(s, inbox);
        s.send(queues, numbered(40, 120));
        await("the second member's share", () -> Scenario.assigned(second, s.name).size() == 2);
        s.send(queues, numbered(120, 160));
        first.shutdown();
        s.send(queues, numbered(160, 200));
        inbox.awaitAll(numbered(0, 200));
        List<String> all = inbox.texts();
        expectOrder(s, all, QUEUES, 200);
        expectNoneBelow(s, "a join and a leave", all.subList(handled, all.size()), 40);
    }

    private static void memberKilled(Scenario s) throws Exception {
        List<MessageQueue> queues = s.createTopic(QUEUES);
        Path output = Files.createTempFile(s.name, null);
        s.atEnd(output.toFile()::delete);
        Process victim = Member.spawn(s.name, output);
        s.atEnd(victim::destroyForcibly);
        s.send(queues, numbered(0, 40));
        s.awaitCommitted(s.name, queues);
        s.send(queues, numbered(40, 80));
        victim.destroyForcibly().waitFor();
        s.send(queues, numbered(80, 120));

        Inbox inbox = new Inbox();
        orderlyMember(s, inbox);
        inbox.awaitAll(numbered(80, 120));
        expectOrder(
                s,
                Stream.concat(Files.readAllLines(output).stream(), inbox.texts().stream()).toList(),
                QUEUES,
                120);
        expectNoneBelow(s, "a kill", inbox.texts(), 40);
    }
}
