import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.perf.Log;
import com.rabbitmq.perf.PerfTest;

import java.io.BufferedReader;
import java.io.InputStreamReader;

/**
 * Keeps RabbitMQ's PerfTest in one warm JVM: {@code RabbitLoad URI}.
 *
 * <p>Each line of input is {@code test ARGUMENTS...} or {@code delete QUEUE}. An answer ends with
 * the line {@code done N}, where N is the number of messages that a deleted queue held.
 */
public class RabbitLoad {
    public static void main(String[] arguments) throws Exception {
        Log.configureLog();
        var factory = new ConnectionFactory();
        factory.setUri(arguments[0]);
        var input = new BufferedReader(new InputStreamReader(System.in));
        try (var connection = factory.newConnection();
                var channel = connection.createChannel()) {
            for (String line; (line = input.readLine()) != null; ) {
                String[] words = line.split(" ", 2);
                int messages = 0;
                if (words[0].equals("test")) {
                    var options =
                            new PerfTest.PerfTestOptions()
                                    .setSystemExiter(
                                            status -> {
                                                if (status != 0) System.exit(status);
                                            });
                    PerfTest.main(("--uri " + arguments[0] + " " + words[1]).split(" "), options);
                } else {
                    messages = channel.queueDelete(words[1]).getMessageCount();
                }
                System.out.println("done " + messages);
            }
        }
    }
}
