package scenarios;

import static scenarios.Messages.body;
import static scenarios.Messages.message;
import static scenarios.Waiting.await;

import static java.nio.charset.StandardCharsets.UTF_8;

import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.RequestCallback;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.client.utils.MessageUtil;
import org.apache.rocketmq.common.message.Message;

import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CopyOnWriteArrayList;

/** Request and reply. */
final class Requests {
    static final Map<String, Scenario.Script> ALL = Map.of("request-reply", Requests::requestReply);

    private Requests() {}

    private static void requestReply(Scenario s) throws Exception {
        s.createTopic(1);
        DefaultMQProducer replier = s.start(new DefaultMQProducer(s.name + "-replier"));
        List<SendStatus> statuses = new CopyOnWriteArrayList<>();
        DefaultMQPushConsumer responder = s.pushConsumer(s.name, s.name);
        responder.registerMessageListener(
                (MessageListenerConcurrently)
                        (messages, context) -> {
                            try {
                                byte[] answer = ("re: " + body(messages.get(0))).getBytes(UTF_8);
                                Message reply =
                                        MessageUtil.createReplyMessage(messages.get(0), answer);
                                reply.putUserProperty("region", "eu");
                                statuses.add(replier.send(reply).getSendStatus());
                            } catch (Exception error) {
                                error.printStackTrace();
                            }
                            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
                        });
        responder.start();

        // A new producer, as one that knows the route already sends no heartbeat before it asks.
        DefaultMQProducer asker = s.start(new DefaultMQProducer(s.name + "-asker"));
        long patienceMs = Waiting.DEADLINE.toMillis();
        Message reply = asker.request(message(s.name, "ping"), patienceMs);
        s.expect("reply", "re: ping eu", body(reply) + " " + reply.getUserProperty("region"));

        CompletableFuture<Message> later = new CompletableFuture<>();
        asker.request(
                message(s.name, "later"),
                new RequestCallback() {
                    @Override
                    public void onSuccess(Message message) {
                        // The 5.x client also calls this, with no message, once the request is
                        // sent.
                        if (message != null) {
                            later.complete(message);
                        }
                    }

                    @Override
                    public void onException(Throwable error) {
                        later.completeExceptionally(error);
                    }
                },
                patienceMs);
        s.expect("reply to a callback", "re: later", body(Waiting.result(later)));
        await("both replies' results", () -> statuses.size() >= 2);
        s.expect(
                "the replier's results", List.of(SendStatus.SEND_OK, SendStatus.SEND_OK), statuses);
    }
}
