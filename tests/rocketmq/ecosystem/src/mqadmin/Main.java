package mqadmin;

import static mqadmin.Printout.attempt;
import static mqadmin.Printout.mqadmin;

import static support.Broker.NAME_SERVER;
import static support.Broker.apogee;
import static support.Checks.eventually;
import static support.Checks.expect;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.alibaba.fastjson2.JSON;
import com.alibaba.fastjson2.JSONObject;

import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageQueue;

import support.Checks;

import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;

/** An operator's day: mqadmin's commands on one topic and one group, with live consumers. */
public final class Main {
    private static final String CLUSTER = " -c DefaultCluster";

    private final DefaultMQProducer producer = new DefaultMQProducer("shop");
    private final List<DefaultMQPushConsumer> members = new ArrayList<>();

    /** Message {@code n} is in queue {@code n % 2}, at offset {@code n / 2}. */
    private final List<SendResult> sent = new ArrayList<>();

    private final Set<Integer> consumed = ConcurrentHashMap.newKeySet();

    private Main() {}

    public static void main(String[] arguments) {
        Checks.runAndExit(new Main()::run);
    }

    private void run() throws Exception {
        producer.setNamesrvAddr(NAME_SERVER);
        producer.setSendMsgTimeout(30_000);
        producer.start();
        createTopics();
        createGroup();
        send(6);
        showCluster();
        join("first");
        join("second");
        showLiveGroup();
        findMessages();
        resetLiveGroup();
        members.forEach(DefaultMQPushConsumer::shutdown);
        send(3);
        showStoppedGroup();
        resetStoppedGroup();
        delete();
    }

    private void createTopics() throws Exception {
        mqadmin("updateTopic -t orders -r 2 -w 2" + CLUSTER);
        expect("updateTopic -c, then topicRoute", List.of("apogee 2 2 6"), route("orders"));
        mqadmin("updateTopic -t ledger -o true -a +message.type=FIFO -b " + NAME_SERVER);
        expect("updateTopic -b -o", List.of("apogee 8 8 6"), route("ledger"));
        mqadmin("updateTopic -t ledger -r 12 -w 10 -p 4 -o true" + CLUSTER);
        expect("updateTopic changes a topic", List.of("apogee 12 10 4"), route("ledger"));
        Printout route = mqadmin("topicRoute -t orders");
        expect("topicRoute names the address", true, route.has('"' + NAME_SERVER + '"'));
        expect("topicList", List.of("ledger", "orders"), topics());
    }

    private void createGroup() throws Exception {
        mqadmin("updateSubGroup -g billing -r 4" + CLUSTER);
        expect("updateSubGroup", 5, groupInfo().getInteger("max_attempts"));
    }

    private void showCluster() {
        expect(
                "clusterList",
                List.of("apogee 0 " + NAME_SERVER + " true"),
                mqadmin("clusterList").rows("DefaultCluster", 1, 2, 3, 13));
        expect(
                "clusterList -m",
                List.of("apogee 6 0"),
                mqadmin("clusterList -m").rows("DefaultCluster", 1, 4, 5));
        Printout status = mqadmin("topicStatus -t orders");
        expect("topicStatus", List.of("0 0 3", "1 0 3"), status.rows("apogee", 1, 2, 3));
        expect("topicStatus has times", true, status.rows("apogee", 4).get(0).startsWith("2"));
    }

    private void showLiveGroup() throws Exception {
        eventually("the members consume", Set.of(0, 1, 2, 3, 4, 5), () -> consumed);
        awaitProgress("consumerProgress", "0 3 3 0", "1 3 3 0");
        List<String> ids = members.stream().map(each -> each.buildMQClientId()).sorted().toList();
        Printout connections = mqadmin("consumerConnection -g billing");
        expect("consumerConnection: members", ids, connections.rows(".+@.+", 0));
        expect(
                "consumerConnection: clients",
                List.of("JAVA V5_5_1", "JAVA V5_5_1"),
                connections.rows(".+@.+", 2, 3));
        expect("consumerConnection: filter", List.of("paid"), connections.rows("orders", 1));
        expect(
                "consumerConnection: settings",
                List.of("CONSUME_PASSIVELY", "CLUSTERING", "CONSUME_FROM_LAST_OFFSET"),
                connections.fields("ConsumeType", "MessageModel", "ConsumeFromWhere"));
        expect("group info: members", ids, shownMembers());
        expect(
                "group info: addresses",
                connections.rows(".+@.+", 1),
                shown("members").stream().map(each -> each.getString("address")).sorted().toList());
        eventually(
                "consumerProgress -s names who holds each queue",
                List.of("0 " + producer.getClientIP(), "1 " + producer.getClientIP()),
                () -> mqadmin("consumerProgress -g billing -s true").rows("orders", 2, 5));
        expect(
                "consumerProgress lists the groups",
                List.of("billing 2 V5_5_1 PUSH CLUSTERING 0"),
                mqadmin("consumerProgress").rows("[a-z]+", 0, 1, 2, 3, 4, 6));
        expect("group ls", List.of("billing"), apogee("group ls --names").lines().toList());
        Printout readers = mqadmin("topicList -c");
        expect("topicList -c", true, readers.has("DefaultCluster orders billing"));
    }

    private void findMessages() throws Exception {
        SendResult third = sent.get(3);
        expect(
                "queryMsgByKey",
                List.of(third.getMsgId() + " 1 1"),
                mqadmin("queryMsgByKey -t orders -k order-3").rows("[0-9A-F]+", 0, 1, 2));
        expect(
                "queryMsgByKey with a shared key",
                sent.stream().map(SendResult::getMsgId).sorted().toList(),
                mqadmin("queryMsgByKey -t orders -k shop").rows("[0-9A-F]+", 0));
        expect(
                "queryMsgByKey with an unknown key",
                true,
                attempt("queryMsgByKey -t orders -k order-99").has("no message"));
        expectMessage("queryMsgByUniqueKey -t orders -i " + third.getMsgId(), 3, "CONSUMED");
        expectMessage("queryMsgById -t orders -i " + third.getOffsetMsgId(), 3, "CONSUMED");
        expectMessage("queryMsgByOffset -t orders -b apogee -i 1 -o 1", 3, "CONSUMED");
    }

    private void resetLiveGroup() throws Exception {
        consumed.clear();
        expect("resetOffsetByTime, live", List.of("0 0", "1 0"), reset("0"));
        eventually("the members consume again", Set.of(0, 1, 2, 3, 4, 5), () -> consumed);
        awaitProgress("consumerProgress after the reset", "0 3 3 0", "1 3 3 0");
    }

    private void showStoppedGroup() throws Exception {
        awaitProgress("consumerProgress with a backlog", "0 5 3 2", "1 4 3 1");
        Printout progress = mqadmin("consumerProgress -g billing");
        expect("consumerProgress: total", "3", progress.field("Consume Diff Total"));
        expect("group info: lag", 3, groupInfo().getInteger("lag"));
        expect("group info: no members", List.of(), shownMembers());
        expect(
                "consumerConnection with no members",
                true,
                attempt("consumerConnection -g billing").has("CODE: 206"));
        expectMessage("queryMsgById -t orders -i " + sent.get(8).getOffsetMsgId(), 8, "NOT_ONLINE");
    }

    private void resetStoppedGroup() throws Exception {
        expect("resetOffsetByTime to now", List.of("0 5", "1 4"), reset("now"));
        awaitProgress("consumerProgress at the end", "0 5 5 0", "1 4 4 0");
        mqadmin("resetOffsetByTime -g billing -t orders -s now -q 1 -o 2 -b " + NAME_SERVER);
        awaitProgress("resetOffsetByTime of one queue", "0 5 5 0", "1 4 2 2");
        expect("group info: lag after the reset", 2, groupInfo().getInteger("lag"));
    }

    private void delete() throws Exception {
        mqadmin("deleteSubGroup -g billing -r true" + CLUSTER);
        expect("deleteSubGroup", "", apogee("group ls --names"));
        mqadmin("deleteTopic -t orders" + CLUSTER);
        expect("deleteTopic", List.of("ledger"), topics());
        expect("topic ls", List.of("ledger"), apogee("topic ls --names").lines().toList());
        expect("topicRoute of no topic", true, attempt("topicRoute -t orders").has("CODE: 17"));
    }

    private void send(int count) throws Exception {
        for (int end = sent.size() + count, number = sent.size(); number < end; number++) {
            byte[] body = String.valueOf(number).getBytes(UTF_8);
            Message message = new Message("orders", "paid", "order-" + number + " shop", body);
            sent.add(producer.send(message, new MessageQueue("orders", "apogee", number % 2)));
        }
    }

    private void join(String name) throws Exception {
        DefaultMQPushConsumer member = new DefaultMQPushConsumer("billing");
        member.setNamesrvAddr(NAME_SERVER);
        member.setInstanceName(name);
        member.subscribe("orders", "paid");
        MessageListenerConcurrently listener =
                (messages, context) -> {
                    messages.forEach(
                            each ->
                                    consumed.add(
                                            Integer.valueOf(new String(each.getBody(), UTF_8))));
                    return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
                };
        member.registerMessageListener(listener);
        member.start();
        members.add(member);
    }

    /** Each row is queue, end, offset and lag. Both tools must show it. */
    private static void awaitProgress(String what, String... rows) throws Exception {
        eventually(what + ", in group info", List.of(rows), Main::shownProgress);
        eventually(
                what,
                List.of(rows),
                () -> mqadmin("consumerProgress -g billing").rows("orders", 2, 3, 4, 5));
    }

    private static void expectMessage(String command, int number, String track) throws Exception {
        Printout printout = mqadmin(command);
        String name = command.split(" ")[0];
        expect(name + ": body", String.valueOf(number), printout.takeBody());
        expect(
                name + ": fields",
                List.of(
                        "orders",
                        "[paid]",
                        "[order-" + number + " shop]",
                        "" + number % 2,
                        "" + number / 2,
                        NAME_SERVER),
                printout.fields("Topic", "Tags", "Keys", "Queue ID", "Queue Offset", "Store Host"));
        expect(
                name + ": " + track,
                true,
                printout.has("consumerGroup=billing, trackType=" + track + ","));
    }

    private static List<String> reset(String time) {
        return mqadmin("resetOffsetByTime -g billing -t orders -s " + time).rows("apogee", 1, 2);
    }

    private static List<String> route(String topic) {
        return mqadmin("topicRoute -l -t " + topic).rows("DefaultCluster", 1, 3, 4, 5);
    }

    private static List<String> topics() {
        return mqadmin("topicList").rows("\\S+", 0);
    }

    private static JSONObject groupInfo() throws Exception {
        return JSON.parseObject(apogee("group info billing --json"));
    }

    /** A list that {@code apogee group info} shows under the topic. */
    private static List<JSONObject> shown(String list) throws Exception {
        return groupInfo().getList("subscriptions", JSONObject.class).stream()
                .filter(each -> each.getString("topic").equals("orders"))
                .flatMap(each -> each.getList(list, JSONObject.class).stream())
                .toList();
    }

    private static List<String> shownMembers() throws Exception {
        return shown("members").stream().map(each -> each.getString("client")).sorted().toList();
    }

    private static List<String> shownProgress() throws Exception {
        List<String> rows = new ArrayList<>();
        for (JSONObject queue : shown("offsets")) {
            long end = queue.getLong("end_offset");
            long offset = queue.getLong("offset");
            rows.add("%s %d %d %d".formatted(queue.get("queue"), end, offset, end - offset));
        }
        return rows;
    }
}
