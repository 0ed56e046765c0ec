package scenarios;

import static scenarios.Messages.bodies;
import static scenarios.Messages.body;
import static scenarios.Messages.message;
import static scenarios.Messages.numbered;
import static scenarios.Messages.sorted;
import static scenarios.Waiting.eventually;

import static java.nio.charset.StandardCharsets.UTF_8;

import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;

import java.util.List;
import java.util.Map;

/** Finding a message by key and by either of its ids. */
final class Lookups {
    static final Map<String, Scenario.Script> ALL =
            Map.of(
                    "lookup-key", Lookups::key,
                    "lookup-id", Lookups::id);

    private Lookups() {}

    static List<MessageExt> byKey(Scenario s, String topic, String key) throws Exception {
        return s.producer().queryMessage(topic, key, 32, 0, Long.MAX_VALUE).getMessageList();
    }

    private static void key(Scenario s) throws Exception {
        s.createTopic(2);
        s.createTopic(s.name + "-other", 1);
        s.producer()
                .send(new Message(s.name + "-other", "", "order-7", "elsewhere".getBytes(UTF_8)));
        for (String keys : List.of("order-70", "order-7", "order-7 customer-12")) {
            s.producer().send(new Message(s.name, "", keys, keys.getBytes(UTF_8)));
        }
        s.expect(
                "by a second key",
                List.of("order-7 customer-12"),
                bodies(eventually("the index", () -> byKey(s, s.name, "customer-12"))));
        s.expect(
                "by a shared key",
                List.of("order-7", "order-7 customer-12"),
                sorted(bodies(byKey(s, s.name, "order-7"))));
        s.expect(
                "found with a limit of one",
                1,
                s.producer()
                        .queryMessage(s.name, "order-7", 1, 0, Long.MAX_VALUE)
                        .getMessageList()
                        .size());
        s.expect(
                "code for an unknown key",
                208,
                Scenario.replyCode(() -> byKey(s, s.name, "order")));
        s.expect(
                "code for a time before it",
                208,
                Scenario.replyCode(
                        () -> s.producer().queryMessage(s.name, "order-7", 32, 0, 1000)));
    }

    private static void id(Scenario s) throws Exception {
        s.send(s.createTopic(1), numbered(0, 3));
        SendResult sent = s.producer().send(message(s.name, "wanted"));
        // viewMessage would first read this id as an offset id, and dial the address inside it.
        MessageExt byId =
                eventually(
                        "the index",
                        () ->
                                s.producer()
                                        .getDefaultMQProducerImpl()
                                        .queryMessageByUniqKey(s.name, sent.getMsgId()));
        s.expect("by id", "wanted at 3", body(byId) + " at " + byId.getQueueOffset());
        MessageExt byOffsetId = s.producer().viewMessage(s.name, sent.getOffsetMsgId());
        s.expect(
                "by offset id",
                "wanted at 3",
                body(byOffsetId) + " at " + byOffsetId.getQueueOffset());
    }
}
