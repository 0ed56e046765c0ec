import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.Arrays;
import java.util.Locale;
import java.util.Random;

/**
 * One run of a workload, which a load program reads as a line: {@code WORKLOAD NAME COUNT BYTES
 * RATE}. It answers in the lines that meter.py describes.
 */
record Job(String workload, String name, int count, int sizeBytes, int rate, boolean timed) {
    static final BufferedReader INPUT = new BufferedReader(new InputStreamReader(System.in));

    interface Step {
        void run() throws Exception;
    }

    interface Runner {
        void run(Job job) throws Exception;
    }

    /** Runs jobs until the input ends or one fails. Then it ends the client's threads too. */
    static void serve(Step connect, Runner runner) {
        try {
            connect.run();
            for (String line; (line = INPUT.readLine()) != null; ) {
                String[] words = line.split(" ");
                int[] numbers = Arrays.stream(words).skip(2).mapToInt(Integer::parseInt).toArray();
                runner.run(new Job(words[0], words[1], numbers[0], numbers[1], numbers[2], true));
                System.out.println("{\"phase\": \"done\"}");
            }
            Runtime.getRuntime().halt(0);
        } catch (Throwable failure) {
            failure.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
    }

    static void expect(String what, long found, long expected) {
        if (found != expected)
            throw new IllegalStateException(what + ": expected " + expected + ", found " + found);
    }

    Job untimed() {
        return new Job(workload, name, count, sizeBytes, rate, false);
    }

    Job withCount(int messages) {
        return new Job(workload, name, messages, sizeBytes, rate, timed);
    }

    /** Random ones, to be sent in turns. */
    byte[][] bodies() {
        var bodies = new byte[1024][sizeBytes];
        for (byte[] body : bodies) new Random().nextBytes(body);
        return bodies;
    }

    /**
     * Does the work and checks it. If the job is timed, prints its figures.
     *
     * @param latenciesNs filled by the work, or null if it sends nothing
     */
    void phase(long[] latenciesNs, Step work, Step check) throws Exception {
        edge("start");
        long beganNs = System.nanoTime();
        work.run();
        double seconds = (System.nanoTime() - beganNs) / 1e9;
        edge("end");
        check.run();
        if (!timed) return;
        String sends = "";
        if (latenciesNs != null) {
            Arrays.sort(latenciesNs);
            sends =
                    String.format(
                            Locale.ROOT,
                            ", \"sent_bytes\": %d, \"median_us\": %f, \"p99_us\": %f",
                            (long) count * sizeBytes,
                            latenciesNs[latenciesNs.length / 2] / 1e3,
                            latenciesNs[latenciesNs.length * 99 / 100] / 1e3);
        }
        System.out.printf(
                Locale.ROOT,
                "{\"workload\": \"%s\", \"messages\": %d, \"rate\": %f%s}%n",
                workload,
                count,
                count / seconds,
                sends);
    }

    private void edge(String phase) throws Exception {
        if (!timed) return;
        System.out.println("{\"phase\": \"" + phase + "\"}");
        INPUT.readLine();
    }
}
