package scenarios;

import static scenarios.Messages.message;
import static scenarios.Scenario.replyCode;

import static java.nio.charset.StandardCharsets.UTF_8;

import org.apache.rocketmq.client.apis.ClientConfiguration;
import org.apache.rocketmq.client.apis.ClientServiceProvider;
import org.apache.rocketmq.client.apis.StaticSessionCredentialsProvider;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;
import org.apache.rocketmq.client.apis.consumer.SimpleConsumer;
import org.apache.rocketmq.client.apis.producer.Producer;
import org.apache.rocketmq.client.apis.producer.TransactionResolution;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.TransactionListener;
import org.apache.rocketmq.client.producer.TransactionMQProducer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.remoting.RPCHook;

import java.time.Duration;
import java.util.List;
import java.util.Map;

/**
 * Clients with credentials. The user shop may send to "orders", and bill may consume it as the
 * group "billing". A secret is the user's name and then the property {@code secret.suffix}.
 */
final class Signed {
    static final String SUFFIX = System.getProperty("secret.suffix");
    private static final String TOPIC = "orders";
    private static final String GROUP = "billing";
    private static final int NO_PERMISSION = 16;
    private static final String UNAUTHORIZED = "40100";

    private Signed() {}

    static void classic(Scenario s) throws Exception {
        var shop = new TransactionMQProducer("shop", hook("shop", SUFFIX));
        shop.setTransactionListener(new CommitWhenAsked());
        s.start(shop);
        String id = shop.send(message(TOPIC, "one 訂單")).getMsgId();
        shop.send(List.of(message(TOPIC, "two"), message(TOPIC, "x".repeat(1 << 20))));
        shop.sendMessageInTransaction(message(TOPIC, "checked"), null);
        s.expect("another topic", NO_PERMISSION, replyCode(() -> shop.send(message("pay", "x"))));

        var sharing = new AllocateMessageQueueAveragely();
        var bill = new DefaultMQPushConsumer(GROUP, hook("bill", SUFFIX), sharing);
        Inbox retried = new Inbox();
        s.own(bill, DefaultMQPushConsumer::shutdown).subscribe(TOPIC, "*");
        bill.registerMessageListener(
                (MessageListenerConcurrently)
                        (messages, context) -> {
                            if (messages.get(0).getReconsumeTimes() == 0) {
                                return ConsumeConcurrentlyStatus.RECONSUME_LATER;
                            }
                            retried.add(messages);
                            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
                        });
        bill.start();
        retried.awaitAll(List.of("one 訂單", "two", "x".repeat(1 << 20), "checked"));
        s.expect("found by id", "one 訂單", Messages.body(bill.viewMessage(TOPIC, id)));

        for (RPCHook hook : new RPCHook[] {hook("shop", "wrong"), null}) {
            var stranger = s.own(new DefaultMQProducer("other", hook), DefaultMQProducer::shutdown);
            stranger.start();
            var api = stranger.getDefaultMQProducerImpl().getMqClientFactory().getMQClientAPIImpl();
            int timeoutMs = Scenario.TIMEOUT_MS;
            int code = replyCode(() -> api.getTopicRouteInfoFromNameServer(TOPIC, timeoutMs));
            s.expect("a stranger", NO_PERMISSION, code);
        }
    }

    static void sdk(Scenario s) throws Exception {
        Producer shop = producer("shop", SUFFIX);
        var message =
                ClientServiceProvider.loadService()
                        .newMessageBuilder()
                        .setTopic(TOPIC)
                        .setBody("x".getBytes(UTF_8));
        shop.send(message.build());
        shop.send(message.build(), shop.beginTransaction());
        SimpleConsumer bill = consumer();
        for (var received : Sdk.take(bill, 2)) {
            bill.ack(received);
        }
        Producer reader = producer("bill", SUFFIX);
        s.expect("a reader's send", UNAUTHORIZED, Sdk.outcome(() -> reader.send(message.build())));
        s.expect("a wrong secret", UNAUTHORIZED, Sdk.outcome(() -> producer("shop", "wrong")));
        s.ask("remove bill");
        s.expect("removed", UNAUTHORIZED, Sdk.outcome(() -> bill.receive(1, Sdk.INVISIBLE)));
    }

    private static Producer producer(String user, String suffix) throws Exception {
        return ClientServiceProvider.loadService()
                .newProducerBuilder()
                .setClientConfiguration(configuration(user, suffix))
                .setTopics(TOPIC)
                .setTransactionChecker(half -> TransactionResolution.COMMIT)
                .build();
    }

    private static SimpleConsumer consumer() throws Exception {
        return ClientServiceProvider.loadService()
                .newSimpleConsumerBuilder()
                .setClientConfiguration(configuration("bill", SUFFIX))
                .setConsumerGroup(GROUP)
                .setAwaitDuration(Duration.ofSeconds(5))
                .setSubscriptionExpressions(Map.of(TOPIC, FilterExpression.SUB_ALL))
                .build();
    }

    private static ClientConfiguration configuration(String user, String suffix) {
        return ClientConfiguration.newBuilder()
                .setEndpoints(Sdk.ENDPOINTS)
                .setRequestTimeout(Duration.ofMillis(Scenario.TIMEOUT_MS))
                .setCredentialProvider(new StaticSessionCredentialsProvider(user, user + suffix))
                .build();
    }

    /** Before 5.3.3 these classes are in a jar of their own, which only these scenarios need. */
    private static RPCHook hook(String user, String suffix) throws ReflectiveOperationException {
        Class<?> credentials = Class.forName("org.apache.rocketmq.acl.common.SessionCredentials");
        var constructor = credentials.getConstructor(String.class, String.class);
        return (RPCHook)
                Class.forName("org.apache.rocketmq.acl.common.AclClientRPCHook")
                        .getConstructor(credentials)
                        .newInstance(constructor.newInstance(user, user + suffix));
    }

    private static final class CommitWhenAsked implements TransactionListener {
        @Override
        public LocalTransactionState executeLocalTransaction(Message message, Object argument) {
            return LocalTransactionState.UNKNOW;
        }

        @Override
        public LocalTransactionState checkLocalTransaction(MessageExt message) {
            return LocalTransactionState.COMMIT_MESSAGE;
        }
    }
}
