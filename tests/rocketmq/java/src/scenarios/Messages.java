package scenarios;

import static java.nio.charset.StandardCharsets.UTF_8;

import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageClientExt;
import org.apache.rocketmq.common.message.MessageExt;

import java.util.Collection;
import java.util.List;
import java.util.stream.IntStream;

/** Messages whose bodies are text. */
final class Messages {
    private Messages() {}

    static Message message(String topic, String body) {
        return new Message(topic, body.getBytes(UTF_8));
    }

    static Message message(String topic, String tag, String body) {
        return new Message(topic, tag, body.getBytes(UTF_8));
    }

    static String body(Message message) {
        return new String(message.getBody(), UTF_8);
    }

    static List<String> bodies(Collection<? extends Message> messages) {
        return messages.stream().map(Messages::body).toList();
    }

    /** Bodies that sort in the order of their numbers. */
    static List<String> numbered(int from, int to) {
        return IntStream.range(from, to).mapToObj("%04d"::formatted).toList();
    }

    static List<String> sorted(Collection<String> texts) {
        return texts.stream().sorted().toList();
    }

    /** The broker's own id for a stored copy. */
    static String offsetId(MessageExt message) {
        return ((MessageClientExt) message).getOffsetMsgId();
    }
}
