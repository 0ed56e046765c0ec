import static java.nio.charset.StandardCharsets.UTF_8;

import org.apache.rocketmq.client.apis.ClientConfiguration;
import org.apache.rocketmq.client.apis.ClientServiceProvider;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;

import java.time.Duration;
import java.util.Map;

/** Sends one message and receives it: java -cp 'jars/*' First.java [HOST:PORT] */
public class First {
    public static void main(String[] arguments) throws Exception {
        var endpoint = arguments.length > 0 ? arguments[0] : "localhost:8081";
        var configuration = ClientConfiguration.newBuilder().setEndpoints(endpoint).build();
        var sdk = ClientServiceProvider.loadService();

        try (var producer =
                sdk.newProducerBuilder().setClientConfiguration(configuration).build()) {
            var body = "order 7 paid".getBytes(UTF_8);
            producer.send(sdk.newMessageBuilder().setTopic("orders").setBody(body).build());
        }

        try (var consumer =
                sdk.newSimpleConsumerBuilder()
                        .setClientConfiguration(configuration)
                        .setConsumerGroup("billing")
                        .setSubscriptionExpressions(Map.of("orders", FilterExpression.SUB_ALL))
                        .setAwaitDuration(Duration.ofSeconds(20))
                        .build()) {
            for (var message : consumer.receive(16, Duration.ofSeconds(30))) {
                System.out.println(UTF_8.decode(message.getBody()));
                consumer.ack(message);
            }
        }
    }
}
