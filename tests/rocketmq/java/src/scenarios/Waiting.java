package scenarios;

import org.apache.rocketmq.client.exception.MQClientException;

import java.time.Duration;
import java.util.concurrent.Callable;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;

/** Waits for conditions. Only a failing scenario waits until the deadline. */
final class Waiting {
    /** Longer than a queue lock's lease plus a heartbeat and a rebalance. */
    static final Duration DEADLINE = Duration.ofSeconds(Long.getLong("deadline.seconds", 150));

    private static final long POLL_INTERVAL_MS = 100;

    private Waiting() {}

    static void await(String what, Callable<Boolean> condition) throws Exception {
        eventually(what, () -> condition.call() ? true : null);
    }

    /** Repeats a call until it gives a value. The client says "not found" with an exception. */
    static <T> T eventually(String what, Callable<T> attempt) throws Exception {
        long deadline = System.nanoTime() + DEADLINE.toNanos();
        Exception last = null;
        while (System.nanoTime() < deadline) {
            try {
                T value = attempt.call();
                if (value != null) {
                    return value;
                }
            } catch (MQClientException error) {
                last = error;
            }
            Thread.sleep(POLL_INTERVAL_MS);
        }
        throw new AssertionError("gave up waiting: " + what, last);
    }

    static <T> T result(Future<T> future) throws Exception {
        return future.get(DEADLINE.toSeconds(), TimeUnit.SECONDS);
    }
}
