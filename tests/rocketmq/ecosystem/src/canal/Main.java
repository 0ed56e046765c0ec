package canal;

import static support.Broker.apogee;
import static support.Checks.eventually;
import static support.Checks.expect;

import ch.qos.logback.classic.Level;
import ch.qos.logback.classic.Logger;

import com.alibaba.fastjson2.JSON;

import org.slf4j.LoggerFactory;

import support.Broker;
import support.Checks;

import java.net.InetSocketAddress;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Statement;
import java.util.ArrayList;
import java.util.EnumMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;

/** MySQL's binlog, through canal into the broker, and back out through canal's connector. */
public final class Main {
    static final String USER = "canal";
    static final String PASSWORD = "canal";
    private static final int ROWS = 20;

    private final Statement sql;
    private final List<Change> written = new ArrayList<>();
    private final Map<Format, Source> sources = new EnumMap<>(Format.class);
    private final Map<Format, Sink> sinks = new EnumMap<>(Format.class);
    private int version;

    private Main(Statement sql) {
        this.sql = sql;
    }

    public static void main(String[] arguments) {
        Checks.runAndExit(Main::connectAndRun);
    }

    private static void connectAndRun() throws Exception {
        ((Logger) LoggerFactory.getLogger(Logger.ROOT_LOGGER_NAME)).setLevel(Level.WARN);
        int port = Integer.parseInt(Broker.variable("MYSQL_PORT"));
        String url = "jdbc:mysql://127.0.0.1:" + port + "/shop?useSSL=false&characterEncoding=utf8";
        try (Connection connection = DriverManager.getConnection(url, USER, PASSWORD)) {
            Main main = new Main(connection.createStatement());
            main.startCanal(new InetSocketAddress("127.0.0.1", port));
            main.throughRollbacks();
            main.throughAKill();
        }
    }

    private void startCanal(InetSocketAddress database) throws Exception {
        sql.execute("CREATE TABLE orders (id INT PRIMARY KEY, version INT, note TEXT)");
        ResultSet end = sql.executeQuery("SHOW MASTER STATUS");
        end.next();
        String position = "{\"journalName\":\"%s\",\"position\":%d}";
        Source.startServer(database, position.formatted(end.getString(1), end.getLong(2)));
        for (Format format : Format.values()) {
            sources.put(format, Source.start(format));
        }
        changeEachRow("INSERT", "INSERT INTO orders VALUES (%1$d, %2$d, '%3$s')");
        for (Format format : Format.values()) {
            eventually(
                    format + ": canal creates its topic",
                    true,
                    () -> apogee("topic ls --names").contains(format.topic()));
            Sink sink = new Sink(format);
            sinks.put(format, sink);
            new Thread(() -> Checks.runAndExit(sink::read)).start();
        }
    }

    private void throughRollbacks() throws Exception {
        update(20);
        for (Format format : Format.values()) {
            awaitEveryChange(format);
            Sink sink = sinks.get(format);
            expect(format + ": the connector rolled back", true, sink.rollbacks() > 0);
            expect(
                    format + ": each row's changes came once, in order",
                    byRow(written),
                    byRow(sink.acked()));
        }
    }

    /** canal replays a batch whose send failed, so a change may come again, but never early. */
    private void throughAKill() throws Exception {
        update(20);
        Broker.ask("kill");
        update(5);
        for (Format format : Format.values()) {
            eventually(format + ": canal's send fails", true, sources.get(format)::hasReplayed);
        }
        Broker.ask("start");
        update(10);
        changeEachRow("DELETE", "DELETE FROM orders WHERE id = %1$d");
        for (Format format : Format.values()) {
            awaitEveryChange(format);
            eventually(format + ": the group has no lag", 0, () -> lag(format));
            List<Change> acked = sinks.get(format).acked();
            String what = "%s: each row's changes came in order (%d changes, %d repeats)";
            expect(
                    what.formatted(format, written.size(), acked.size() - written.size()),
                    byRow(written),
                    byRow(acked.stream().distinct().toList()));
            expect(
                    format + ": no repeat undoes a row's last change",
                    List.of("DELETE"),
                    byRow(acked).values().stream()
                            .map(row -> row.get(row.size() - 1).kind())
                            .distinct()
                            .toList());
        }
    }

    private void awaitEveryChange(Format format) throws Exception {
        eventually(
                format + ": every change arrives",
                written.size(),
                () -> new HashSet<>(sinks.get(format).acked()).size());
    }

    private void update(int rounds) throws SQLException {
        for (int round = 0; round < rounds; round++) {
            version++;
            changeEachRow(
                    "UPDATE", "UPDATE orders SET version = %2$d, note = '%3$s' WHERE id = %1$d");
        }
    }

    /** The first row is long enough for the producer to compress. */
    private void changeEachRow(String kind, String statement) throws SQLException {
        for (int id = 0; id < ROWS; id++) {
            String note = "订单 " + id + "-".repeat(id == 0 ? 5000 : 1) + version;
            sql.execute(statement.formatted(id, version, note));
            written.add(new Change(id, kind, version, note));
        }
    }

    private static int lag(Format format) throws Exception {
        return JSON.parseObject(apogee("group info " + format.topic() + " --json"))
                .getInteger("lag");
    }

    private static Map<Integer, List<Change>> byRow(List<Change> changes) {
        return changes.stream().collect(Collectors.groupingBy(Change::id));
    }
}
