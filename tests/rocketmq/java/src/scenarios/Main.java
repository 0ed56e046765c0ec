package scenarios;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.OutputStream;
import java.io.PrintStream;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import java.util.stream.Stream;

/**
 * Runs scenarios side by side against one name server address, which is all that they know.
 *
 * <p>Arguments: {@code ADDRESS apogee|rocketmq [SCENARIO...]}. Output is one line for each
 * observation, {@code scenario: what = value}, with no ids or times. Failures go to standard error.
 * The broker needs the delay levels of {@link Delays#LEVEL_SECONDS} and prompt transaction checks.
 * With {@code -Dendpoints=HOST:PORT}, the scenarios are those of the gRPC SDK.
 */
public final class Main {
    static final PrintStream OUTPUT = System.out;
    static final BufferedReader INPUT = new BufferedReader(new InputStreamReader(System.in, UTF_8));
    private static final Duration RUN_LIMIT = Duration.ofMinutes(6);

    private Main() {}

    public static void main(String[] arguments) throws InterruptedException {
        configureClients(arguments[0]);
        boolean onApogee = arguments[1].equals("apogee");
        Map<String, Scenario.Script> scripts = new TreeMap<>();
        Stream.of(
                        Sends.ALL,
                        Pushes.ALL,
                        Pulls.ALL,
                        Retries.ALL,
                        Delays.ALL,
                        Transactions.ALL,
                        Lookups.ALL,
                        Requests.ALL,
                        Groups.ALL)
                .forEach(scripts::putAll);
        if (Sdk.ENDPOINTS != null) {
            scripts.clear();
            Stream.of(SdkSends.ALL, SdkReceives.ALL, SdkOrder.ALL).forEach(scripts::putAll);
        }
        List<String> names = List.of(arguments).subList(2, arguments.length);
        if (names.isEmpty()) {
            names = List.copyOf(scripts.keySet());
        }
        scripts.putAll(Operated.ALL);
        scripts.put("sdk-restart", SdkOrder::restart);
        scripts.put("signed", Signed::classic);
        scripts.put("sdk-signed", Signed::sdk);
        if (!scripts.keySet().containsAll(names)) {
            System.err.println("choose scenarios from " + scripts.keySet());
            System.exit(2);
        }

        // Forty clients that all load their classes at once time each other out.
        if (Signed.SUFFIX == null && !new Scenario("warm-up", onApogee).passes(Main::warmUp)) {
            Runtime.getRuntime().halt(1);
        }
        ExecutorService threads = Executors.newCachedThreadPool();
        List<Callable<Boolean>> runs = new ArrayList<>();
        for (String name : names) {
            runs.add(() -> new Scenario(name, onApogee).passes(scripts.get(name)));
        }
        List<Future<Boolean>> outcomes =
                threads.invokeAll(runs, RUN_LIMIT.toSeconds(), TimeUnit.SECONDS);
        List<String> failed = new ArrayList<>();
        for (int index = 0; index < names.size(); index++) {
            if (!passed(outcomes.get(index))) {
                failed.add(names.get(index));
            }
        }
        System.err.println(names.size() + " scenarios ran; failed: " + failed);
        Runtime.getRuntime().halt(failed.isEmpty() ? 0 : 1);
    }

    private static void warmUp(Scenario scenario) throws Exception {
        scenario.producer();
        if (Sdk.ENDPOINTS != null) {
            new Sdk(scenario, "NORMAL").send("first");
        }
    }

    static void configureClients(String nameServer) {
        System.setProperty("rocketmq.namesrv.addr", nameServer);
        // The client's logger describes its own setup there.
        System.setOut(new PrintStream(OutputStream.nullOutputStream()));
        // A busy machine can miss the client's fixed limits of 1 s and 3 s.
        System.setProperty("com.rocketmq.remoting.client.closeSocketIfTimeout", "false");
        System.setProperty("com.rocketmq.remoting.client.connect.timeout", "30000");
    }

    private static boolean passed(Future<Boolean> outcome) throws InterruptedException {
        try {
            return !outcome.isCancelled() && outcome.get();
        } catch (ExecutionException error) {
            error.printStackTrace();
            return false;
        }
    }
}
