package scenarios;

import static scenarios.Waiting.await;

import static java.nio.charset.StandardCharsets.UTF_8;

import org.apache.rocketmq.client.apis.ClientConfiguration;
import org.apache.rocketmq.client.apis.ClientConfigurationBuilder;
import org.apache.rocketmq.client.apis.ClientException;
import org.apache.rocketmq.client.apis.ClientServiceProvider;
import org.apache.rocketmq.client.apis.consumer.ConsumeResult;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;
import org.apache.rocketmq.client.apis.consumer.PushConsumer;
import org.apache.rocketmq.client.apis.consumer.SimpleConsumer;
import org.apache.rocketmq.client.apis.message.MessageBuilder;
import org.apache.rocketmq.client.apis.message.MessageView;
import org.apache.rocketmq.client.apis.producer.Producer;
import org.apache.rocketmq.client.apis.producer.ProducerBuilder;
import org.apache.rocketmq.client.apis.producer.SendReceipt;
import org.apache.rocketmq.remoting.protocol.RemotingCommand;

import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.regex.Pattern;

/**
 * A scenario's topic and its clients from the gRPC SDK, which keep their defaults but for a longer
 * timeout. Topics and groups are made with the requests that mqadmin sends.
 */
final class Sdk {
    interface Handler {
        boolean succeeds(MessageView message) throws Exception;
    }

    static final String ENDPOINTS = System.getProperty("endpoints");
    static final Duration INVISIBLE = Duration.ofMinutes(10);
    private static final int PUT_TOPIC = 17;
    private static final int PUT_GROUP = 200;
    private static final Pattern CODE = Pattern.compile("response-code=(\\d+)");

    final ClientServiceProvider provider = ClientServiceProvider.loadService();
    final ClientConfigurationBuilder configuration =
            ClientConfiguration.newBuilder()
                    .setEndpoints(ENDPOINTS)
                    .setRequestTimeout(Duration.ofMillis(Scenario.TIMEOUT_MS));
    private final Scenario scenario;
    private Producer producer;

    Sdk(Scenario scenario, String topicType) throws Exception {
        this(scenario, topicType, 4);
    }

    Sdk(Scenario scenario, String topicType, int queues) throws Exception {
        this.scenario = scenario;
        var request = RemotingCommand.createRequestCommand(PUT_TOPIC, null);
        Map.of(
                        "topic",
                        scenario.name,
                        "defaultTopic",
                        "TBW102",
                        "readQueueNums",
                        "" + queues,
                        "writeQueueNums",
                        "" + queues,
                        "perm",
                        "6",
                        "topicFilterType",
                        "SINGLE_TAG",
                        "order",
                        "false",
                        "attributes",
                        "+message.type=" + topicType)
                .forEach(request::addExtField);
        administer(request);
        // RocketMQ's proxy would remember for 20 s that it found no route.
        scenario.queues(scenario.name);
    }

    /** Makes a group that tries a message three times, a second apart, and returns its name. */
    String group(String suffix, boolean fifo) throws Exception {
        String name = scenario.name + suffix;
        String settings =
                """
                {"groupName": "%s", "consumeMessageOrderly": %b, "retryMaxTimes": 2,
                 "groupRetryPolicy":
                  {"type": "CUSTOMIZED", "customizedRetryPolicy": {"next": [1000, 1000, 1000]}}}
                """;
        var request = RemotingCommand.createRequestCommand(PUT_GROUP, null);
        request.setBody(settings.formatted(name, fifo).getBytes(UTF_8));
        administer(request);
        return name;
    }

    private void administer(RemotingCommand request) throws Exception {
        String broker = scenario.queues("TBW102").get(0).getBrokerName();
        var client = scenario.producer().getDefaultMQProducerImpl().getMqClientFactory();
        client.updateTopicRouteInfoFromNameServer("TBW102");
        String address = client.findBrokerAddressInPublish(broker);
        var remoting = client.getMQClientAPIImpl().getRemotingClient();
        var response = remoting.invokeSync(address, request, Scenario.TIMEOUT_MS);
        if (response.getCode() != 0) {
            throw new AssertionError(response.getRemark());
        }
    }

    ProducerBuilder newProducer() {
        return provider.newProducerBuilder()
                .setClientConfiguration(configuration.build())
                .setTopics(scenario.name);
    }

    Producer producer() throws ClientException {
        if (producer == null) {
            producer = newProducer().build();
        }
        return producer;
    }

    MessageBuilder message(String body) {
        return provider.newMessageBuilder().setTopic(scenario.name).setBody(body.getBytes(UTF_8));
    }

    SendReceipt send(MessageBuilder message) throws ClientException {
        return producer().send(message.build());
    }

    SendReceipt send(String body) throws ClientException {
        return send(message(body));
    }

    SimpleConsumer simple(String group) throws ClientException {
        return simple(group, FilterExpression.SUB_ALL);
    }

    SimpleConsumer simple(String group, FilterExpression filter) throws ClientException {
        return provider.newSimpleConsumerBuilder()
                .setClientConfiguration(configuration.build())
                .setConsumerGroup(group)
                .setAwaitDuration(Duration.ofSeconds(5))
                .setSubscriptionExpressions(Map.of(scenario.name, filter))
                .build();
    }

    PushConsumer push(String group, Handler handler) throws ClientException {
        return provider.newPushConsumerBuilder()
                .setClientConfiguration(configuration.build())
                .setConsumerGroup(group)
                .setSubscriptionExpressions(Map.of(scenario.name, FilterExpression.SUB_ALL))
                .setMessageListener(
                        message -> {
                            try {
                                return handler.succeeds(message)
                                        ? ConsumeResult.SUCCESS
                                        : ConsumeResult.FAILURE;
                            } catch (Exception error) {
                                throw new IllegalStateException(error);
                            }
                        })
                .build();
    }

    /** Receives at least this many messages, and acks none. */
    static List<MessageView> take(SimpleConsumer consumer, int count) throws Exception {
        List<MessageView> taken = new ArrayList<>();
        await(
                count + " messages",
                () -> taken.addAll(consumer.receive(32, INVISIBLE)) && taken.size() >= count);
        return taken;
    }

    /** Receives at least this many bodies, and whatever else one more poll brings, sorted. */
    static List<String> drain(SimpleConsumer consumer, int count) throws Exception {
        List<MessageView> taken = take(consumer, count);
        taken.addAll(consumer.receive(32, INVISIBLE));
        return Messages.sorted(bodies(taken));
    }

    static String body(MessageView message) {
        return UTF_8.decode(message.getBody()).toString();
    }

    static List<String> bodies(Collection<MessageView> messages) {
        return messages.stream().map(Sdk::body).toList();
    }

    /** The broker's code for a failed call, or the SDK's own exception if it made no call. */
    static String outcome(Callable<?> call) {
        try {
            call.call();
            return "OK";
        } catch (Exception error) {
            Throwable cause = error;
            while (cause.getCause() != null) {
                cause = cause.getCause();
            }
            var code = CODE.matcher(String.valueOf(cause.getMessage()));
            return code.find() ? code.group(1) : cause.getClass().getSimpleName();
        }
    }
}
