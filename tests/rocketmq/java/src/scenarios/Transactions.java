package scenarios;

import static scenarios.Messages.bodies;
import static scenarios.Messages.body;
import static scenarios.Messages.message;

import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.TransactionListener;
import org.apache.rocketmq.client.producer.TransactionMQProducer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;

import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeSet;
import java.util.concurrent.Callable;
import java.util.function.Function;

/** Transactions, and the broker's checks on undecided ones. */
final class Transactions {
    static final Map<String, Scenario.Script> ALL =
            Map.of(
                    "transaction-decided",
                    Transactions::decided,
                    "transaction-checked",
                    Transactions::checked,
                    "transaction-retried",
                    Transactions::retried,
                    "transaction-orphaned",
                    Transactions::orphaned,
                    "transaction-decided-twice",
                    Transactions::decidedTwice);

    private static final LocalTransactionState COMMIT = LocalTransactionState.COMMIT_MESSAGE;
    private static final LocalTransactionState ROLLBACK = LocalTransactionState.ROLLBACK_MESSAGE;
    private static final LocalTransactionState UNKNOWN = LocalTransactionState.UNKNOW;

    private Transactions() {}

    /** Sends messages whose local transaction is given with each, and answers checks. */
    private record Sender(TransactionMQProducer producer, String topic) {
        static Sender start(Scenario s, Function<MessageExt, LocalTransactionState> check)
                throws Exception {
            TransactionMQProducer producer = new TransactionMQProducer(s.name);
            // Checks go to producers that have sent a heartbeat.
            producer.setHeartbeatBrokerInterval(1000);
            producer.setTransactionListener(
                    new TransactionListener() {
                        @Override
                        public LocalTransactionState executeLocalTransaction(
                                Message message, Object local) {
                            try {
                                return (LocalTransactionState) ((Callable<?>) local).call();
                            } catch (Exception error) {
                                throw new IllegalStateException(error);
                            }
                        }

                        @Override
                        public LocalTransactionState checkLocalTransaction(MessageExt message) {
                            return check.apply(message);
                        }
                    });
            return new Sender(s.start(producer), s.name);
        }

        SendResult send(String text, Callable<LocalTransactionState> local)
                throws MQClientException {
            Message message = message(topic, "paid", text);
            message.putUserProperty("region", "eu");
            return producer.sendMessageInTransaction(message, local);
        }
    }

    /** No check gets an answer, so the producer's own word is what counts. */
    private static void decided(Scenario s) throws Exception {
        s.createTopic(1);
        Inbox inbox = s.listen();
        Sender sender = Sender.start(s, message -> UNKNOWN);
        sender.send("rolled back", () -> ROLLBACK);
        sender.send("undecided", () -> UNKNOWN);
        SendResult sent = sender.send("committed", () -> COMMIT);
        MessageExt got = inbox.take(1).get(0);
        s.producer().send(message(s.name, "last"));
        s.expect("bodies", List.of("committed"), inbox.before("last"));
        s.expect("offset", 0L, got.getQueueOffset());
        s.expect("fields", "paid eu", got.getTags() + " " + got.getUserProperty("region"));
        s.same("id is kept", sent.getMsgId(), got.getMsgId());
        s.same("transaction id is the message's", sent.getMsgId(), got.getTransactionId());
    }

    private static void checked(Scenario s) throws Exception {
        s.createTopic(1);
        Inbox inbox = s.listen();
        Inbox checks = new Inbox();
        Sender sender =
                Sender.start(
                        s,
                        message -> {
                            checks.add(List.of(message));
                            if (body(message).equals("rolled back")) {
                                return ROLLBACK;
                            }
                            return Collections.frequency(checks.texts(), body(message)) < 3
                                    ? UNKNOWN
                                    : COMMIT;
                        });
        sender.send("rolled back", () -> UNKNOWN);
        SendResult sent = sender.send("committed on the third check", () -> UNKNOWN);
        s.expect(
                "bodies before the commit",
                List.of(),
                inbox.before("committed on the third check"));
        MessageExt check =
                checks.messages().stream()
                        .filter(each -> body(each).startsWith("committed"))
                        .findFirst()
                        .orElseThrow();
        s.expect("the rolled back one was checked", true, checks.texts().contains("rolled back"));
        s.expect(
                "a check's fields",
                s.name + " paid eu",
                String.join(
                        " ", check.getTopic(), check.getTags(), check.getUserProperty("region")));
        s.same("a check names the transaction", sent.getMsgId(), check.getTransactionId());
        s.expect("a check is counted", true, check.getProperty("TRANSACTION_CHECK_TIMES") != null);
    }

    /** A retry carries the properties that hid the first copy. */
    private static void retried(Scenario s) throws Exception {
        s.createTopic(1);
        Inbox inbox = new Inbox();
        DefaultMQPushConsumer consumer = s.pushConsumer(s.name, s.name);
        consumer.setMaxReconsumeTimes(1);
        consumer.registerMessageListener(Retries.failing(inbox, Integer.MAX_VALUE));
        consumer.start();
        Sender.start(s, message -> UNKNOWN).send("committed", () -> COMMIT);
        s.expect("dead letters", List.of("committed"), bodies(s.read("%DLQ%" + s.name, 1)));
        s.expect("deliveries", 2, inbox.messages().size());
    }

    private static void orphaned(Scenario s) throws Exception {
        s.createTopic(1);
        Inbox inbox = s.listen();
        Sender.start(s, message -> COMMIT).send("first", () -> COMMIT);
        Sender leaver = Sender.start(s, message -> UNKNOWN);
        leaver.send("orphan", () -> UNKNOWN);
        leaver.producer().shutdown();
        inbox.awaitAll(List.of("first", "orphan"));
        s.expect("bodies", Set.of("first", "orphan"), new TreeSet<>(inbox.texts()));
    }

    /** A check is answered while the local transaction still runs, and then that commits. */
    private static void decidedTwice(Scenario s) throws Exception {
        s.createTopic(1);
        Inbox inbox = s.listen();
        Inbox checks = new Inbox();
        Sender sender =
                Sender.start(
                        s,
                        message -> {
                            checks.add(List.of(message));
                            return body(message).equals("rolled back") ? ROLLBACK : COMMIT;
                        });
        // A marker that only a check commits arrives after the decisions that were sent before it.
        sender.send(
                "rolled back",
                () -> {
                    checks.awaitAll(List.of("rolled back"));
                    sender.send("marker", () -> UNKNOWN);
                    inbox.awaitAll(List.of("marker"));
                    return COMMIT;
                });
        sender.send(
                "committed",
                () -> {
                    inbox.awaitAll(List.of("committed"));
                    return COMMIT;
                });
        sender.send("last", () -> UNKNOWN);
        List<String> got = inbox.before("last");
        s.expect("the commit is delivered", true, got.contains("committed"));
        s.promise(
                "two commits give a second copy",
                false,
                Collections.frequency(got, "committed") > 1);
        s.promise("a commit after a rollback is delivered", false, got.contains("rolled back"));
    }
}
