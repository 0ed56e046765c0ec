package canal;

import static java.util.concurrent.TimeUnit.SECONDS;

import com.alibaba.otter.canal.client.rocketmq.RocketMQCanalConnector;
import com.alibaba.otter.canal.protocol.CanalEntry;
import com.alibaba.otter.canal.protocol.FlatMessage;
import com.alibaba.otter.canal.protocol.Message;
import com.google.protobuf.InvalidProtocolBufferException;

import support.Broker;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.stream.Collectors;

/** Reads a topic back through canal's own connector, and rolls some batches back. */
final class Sink {
    private static final int BATCH_MESSAGES = 8;
    private static final int ROLLBACK_EVERY_BATCHES = 7;
    private static final int ROLLBACKS_MAX = 6;

    private final Format format;
    private final RocketMQCanalConnector connector;
    private final List<Change> acked = new CopyOnWriteArrayList<>();
    private volatile int rollbacks;

    Sink(Format format) {
        this.format = format;
        connector =
                new RocketMQCanalConnector(
                        Broker.NAME_SERVER,
                        format.topic(),
                        format.topic(),
                        BATCH_MESSAGES,
                        format == Format.FLAT);
        connector.connect();
        connector.subscribe();
    }

    /** The changes of the batches that were acked, in order of arrival. */
    List<Change> acked() {
        return List.copyOf(acked);
    }

    int rollbacks() {
        return rollbacks;
    }

    void read() throws InvalidProtocolBufferException {
        for (int batches = 0; ; ) {
            List<Change> changes = format == Format.FLAT ? nextFlat() : nextProtobuf();
            if (!changes.isEmpty()
                    && batches++ % ROLLBACK_EVERY_BATCHES == 0
                    && rollbacks < ROLLBACKS_MAX) {
                rollbacks++;
                connector.rollback();
            } else {
                acked.addAll(changes);
                connector.ack();
            }
        }
    }

    private List<Change> nextFlat() {
        List<Change> changes = new ArrayList<>();
        for (FlatMessage message : connector.getFlatListWithoutAck(1L, SECONDS)) {
            message.getData().forEach(row -> changes.add(change(message.getType(), row)));
        }
        return changes;
    }

    private List<Change> nextProtobuf() throws InvalidProtocolBufferException {
        List<Change> changes = new ArrayList<>();
        for (Message message : connector.getListWithoutAck(1L, SECONDS)) {
            for (CanalEntry.Entry entry : message.getEntries()) {
                if (entry.getEntryType() == CanalEntry.EntryType.ROWDATA) {
                    CanalEntry.RowChange rows =
                            CanalEntry.RowChange.parseFrom(entry.getStoreValue());
                    String kind = rows.getEventType().name();
                    rows.getRowDatasList().forEach(row -> changes.add(change(kind, columns(row))));
                }
            }
        }
        return changes;
    }

    /** A deleted row has only its old values. */
    private static Map<String, String> columns(CanalEntry.RowData row) {
        return (row.getAfterColumnsCount() > 0
                        ? row.getAfterColumnsList()
                        : row.getBeforeColumnsList())
                .stream()
                        .collect(
                                Collectors.toMap(
                                        CanalEntry.Column::getName, CanalEntry.Column::getValue));
    }

    private static Change change(String kind, Map<String, String> row) {
        return new Change(
                Integer.parseInt(row.get("id")),
                kind,
                Integer.parseInt(row.get("version")),
                row.get("note"));
    }
}
