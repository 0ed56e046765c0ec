package support;

import java.io.PrintStream;
import java.time.Duration;
import java.util.Objects;
import java.util.concurrent.Callable;

/** Expectations. Each prints one line on standard output, and a failed one fails the program. */
public final class Checks {
    /** Longer than a queue lock's lease plus a heartbeat and a rebalance. */
    private static final Duration DEADLINE =
            Duration.ofSeconds(Long.getLong("deadline.seconds", 120));

    private static final long POLL_INTERVAL_MS = 200;
    static final PrintStream OUTPUT = System.out;

    private static volatile boolean failed;

    public interface Program {
        void run() throws Exception;
    }

    private Checks() {}

    /** Ends the JVM with the program, whatever threads its libraries have left. */
    public static void runAndExit(Program program) {
        System.setOut(System.err);
        try {
            program.run();
        } catch (Exception | AssertionError error) {
            error.printStackTrace();
            failed = true;
        }
        Runtime.getRuntime().halt(failed ? 1 : 0);
    }

    /** The program goes on after a failure, so that one run shows them all. */
    public static void expect(String what, Object wanted, Object found) {
        if (Objects.equals(wanted, found)) {
            OUTPUT.println("ok " + what);
        } else {
            failed = true;
            OUTPUT.printf("FAILED %s: wanted %.1000s, found %.1000s%n", what, wanted, found);
        }
    }

    /** Looks again and again, until the value is as wanted or the deadline has passed. */
    public static void eventually(String what, Object wanted, Callable<?> look) throws Exception {
        long deadline = System.nanoTime() + DEADLINE.toNanos();
        Object found = look.call();
        while (!wanted.equals(found) && System.nanoTime() < deadline) {
            Thread.sleep(POLL_INTERVAL_MS);
            found = look.call();
        }
        expect(what, wanted, found);
    }
}
