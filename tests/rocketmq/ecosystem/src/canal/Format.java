package canal;

import java.util.Locale;

/** canal sends flat JSON in batches, and protobuf one message at a time. */
enum Format {
    FLAT,
    PROTOBUF;

    String topic() {
        return "binlog-" + name().toLowerCase(Locale.ROOT);
    }
}
