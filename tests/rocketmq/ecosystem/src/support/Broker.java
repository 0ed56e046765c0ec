package support;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;

/** The broker that the runner has started, as the environment describes it. */
public final class Broker {
    /** Without it, RocketMQ's client would ask a host on the internet for one. */
    public static final String NAME_SERVER = variable("NAMESRV_ADDR");

    private Broker() {}

    /** Runs one of Apogee's own commands, and returns what it printed. */
    public static String apogee(String arguments) throws IOException, InterruptedException {
        List<String> words = new ArrayList<>(List.of(variable("APOGEE")));
        words.addAll(List.of(arguments.split(" ")));
        words.add("--server=" + variable("APOGEE_SERVER"));
        Process process = new ProcessBuilder(words).redirectErrorStream(true).start();
        String output = new String(process.getInputStream().readAllBytes(), UTF_8);
        if (process.waitFor() != 0) {
            throw new AssertionError("apogee " + arguments + ": " + output);
        }
        return output;
    }

    /** Has the runner {@code kill} or {@code start} the broker, and waits until it has. */
    public static void ask(String verb) throws IOException {
        Checks.OUTPUT.println("? " + verb);
        if (System.in.read() != '\n') {
            throw new IOException("the runner did not " + verb + " the broker");
        }
    }

    public static String variable(String name) {
        return Objects.requireNonNull(System.getenv(name), name + " is not set");
    }
}
