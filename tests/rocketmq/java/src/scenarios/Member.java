package scenarios;

import static scenarios.Messages.bodies;

import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;

import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;

/** An orderly consumer in a process of its own, so that it can be killed. */
public final class Member {
    private Member() {}

    /** Prints each body before it counts as handled, and ends with its standard input. */
    public static void main(String[] arguments) throws Exception {
        Main.configureClients(arguments[0]);
        DefaultMQPushConsumer consumer = new DefaultMQPushConsumer(arguments[1]);
        consumer.setMqClientApiTimeout(Scenario.TIMEOUT_MS);
        consumer.setPersistConsumerOffsetInterval(500);
        consumer.subscribe(arguments[1], "*");
        consumer.registerMessageListener(
                (MessageListenerOrderly)
                        (messages, context) -> {
                            bodies(messages).forEach(Main.OUTPUT::println);
                            return ConsumeOrderlyStatus.SUCCESS;
                        });
        consumer.start();
        Main.INPUT.read();
        Runtime.getRuntime().halt(0);
    }

    /** Starts a member of the group {@code name} on the topic {@code name}. */
    static Process spawn(String name, Path output) throws IOException {
        List<String> command = new ArrayList<>();
        command.add(Path.of(System.getProperty("java.home"), "bin", "java").toString());
        command.addAll(ManagementFactory.getRuntimeMXBean().getInputArguments());
        command.addAll(
                List.of(
                        "-cp",
                        System.getProperty("java.class.path"),
                        Member.class.getName(),
                        System.getProperty("rocketmq.namesrv.addr"),
                        name));
        return new ProcessBuilder(command)
                .redirectOutput(output.toFile())
                .redirectError(ProcessBuilder.Redirect.INHERIT)
                .start();
    }
}
