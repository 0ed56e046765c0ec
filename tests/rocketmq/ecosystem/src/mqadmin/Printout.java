package mqadmin;

import static java.nio.charset.StandardCharsets.UTF_8;

import org.apache.rocketmq.tools.command.MQAdminStartup;

import support.Broker;

import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.PrintStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.stream.Collectors;

/** What one mqadmin command printed. mqadmin reports a failure only there, never by its status. */
record Printout(String text) {
    /** Calls the entry point that the mqadmin script does, without a JVM for each command. */
    static Printout attempt(String command) {
        PrintStream log = System.err;
        ByteArrayOutputStream bytes = new ByteArrayOutputStream();
        PrintStream capture = new PrintStream(bytes, true, UTF_8);
        System.setOut(capture);
        System.setErr(capture);
        try {
            MQAdminStartup.main((command + " -n " + Broker.NAME_SERVER).split(" "));
        } finally {
            System.setOut(log);
            System.setErr(log);
        }
        String text = bytes.toString(UTF_8).replaceAll(" +", " ");
        log.println("$ mqadmin " + command + "\n" + text);
        return new Printout(text);
    }

    static Printout mqadmin(String command) {
        Printout printout = attempt(command);
        if (printout.has("Exception")) {
            throw new AssertionError("mqadmin " + command + " failed");
        }
        return printout;
    }

    boolean has(String words) {
        return text.contains(words);
    }

    /** These columns of each line whose first column matches the pattern. */
    List<String> rows(String first, int... columns) {
        return text.lines()
                .map(line -> line.strip().split("\\s+"))
                .filter(cells -> cells[0].matches(first))
                .map(cells -> Arrays.stream(columns).mapToObj(column -> cells[column]))
                .map(cells -> cells.collect(Collectors.joining(" ")))
                .sorted()
                .toList();
    }

    /** What follows each of these labels. */
    List<String> fields(String... labels) {
        return Arrays.stream(labels).map(this::field).toList();
    }

    String field(String label) {
        return text.lines()
                .filter(line -> line.startsWith(label + ":"))
                .map(line -> line.substring(label.length() + 1).strip())
                .findFirst()
                .orElseThrow(() -> new AssertionError(label + " is missing from\n" + text));
    }

    /** Reads and deletes the file in which mqadmin has left a message's body. */
    String takeBody() throws IOException {
        Path file = Path.of(field("Message Body Path"));
        String body = Files.readString(file);
        Files.delete(file);
        return body;
    }
}
