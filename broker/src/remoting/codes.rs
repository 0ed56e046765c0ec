//! The protocol's numbers.

/// What a command asks for.
pub mod request {
    pub const SEND: i32 = 10;
    pub const PULL: i32 = 11;
    pub const FIND_BY_KEY: i32 = 12;
    pub const READ_OFFSET: i32 = 14;
    pub const COMMIT_OFFSET: i32 = 15;
    pub const PUT_TOPIC: i32 = 17;
    pub const RUNTIME: i32 = 28;
    pub const OFFSET_BY_TIME: i32 = 29;
    pub const MAX_OFFSET: i32 = 30;
    pub const MIN_OFFSET: i32 = 31;
    pub const EARLIEST_TIME: i32 = 32;
    pub const VIEW_BY_NUMBER: i32 = 33;
    pub const HEARTBEAT: i32 = 34;
    pub const UNREGISTER: i32 = 35;
    pub const SEND_BACK: i32 = 36;
    pub const END_TRANSACTION: i32 = 37;
    pub const MEMBERS: i32 = 38;
    pub const CHECK_TRANSACTION: i32 = 39;
    pub const MEMBERS_CHANGED: i32 = 40;
    pub const LOCK: i32 = 41;
    pub const UNLOCK: i32 = 42;
    pub const CHECK_FILTER: i32 = 46;
    pub const PUT_VALUE: i32 = 100;
    pub const GET_VALUE: i32 = 101;
    pub const DELETE_VALUE: i32 = 102;
    pub const ROUTE: i32 = 105;
    pub const CLUSTER: i32 = 106;
    pub const PUT_GROUP: i32 = 200;
    pub const GROUPS: i32 = 201;
    pub const TOPIC_STATS: i32 = 202;
    pub const CONNECTIONS: i32 = 203;
    pub const TOPICS: i32 = 206;
    pub const DELETE_GROUP: i32 = 207;
    pub const PROGRESS: i32 = 208;
    pub const DELETE_TOPIC: i32 = 215;
    pub const DELETE_ROUTE: i32 = 216;
    pub const RESET: i32 = 222;
    pub const GROUPS_OF_TOPIC: i32 = 300;
    pub const RUNNING_INFO: i32 = 307;
    pub const SEND_SHORT: i32 = 310;
    pub const SEND_BATCH: i32 = 320;
    pub const SEND_REPLY: i32 = 324;
    pub const SEND_REPLY_SHORT: i32 = 325;
    pub const PUSH_REPLY: i32 = 326;
    pub const TOPIC_SETTINGS: i32 = 351;
    pub const GROUP_SETTINGS: i32 = 352;
    pub const LITE_PULL: i32 = 361;
}

/// How a request ended.
pub mod outcome {
    pub const SUCCESS: i32 = 0;
    pub const FAILED: i32 = 1;
    pub const UNSUPPORTED: i32 = 3;
    pub const ILLEGAL_MESSAGE: i32 = 13;
    pub const UNAVAILABLE: i32 = 14;
    pub const NO_PERMISSION: i32 = 16;
    pub const NO_TOPIC: i32 = 17;
    pub const NOTHING_NEW: i32 = 19;
    pub const PULL_AGAIN: i32 = 20;
    pub const OFFSET_MOVED: i32 = 21;
    pub const NOT_FOUND: i32 = 22;
    pub const BAD_FILTER: i32 = 23;
    pub const NO_SUBSCRIPTION: i32 = 24;
    pub const STALE_SUBSCRIPTION: i32 = 25;
    pub const NO_GROUP: i32 = 26;
    pub const BAD_PARAMETER: i32 = 29;
    pub const OFFLINE: i32 = 206;
}

/// The bits of a message's `sysFlag`.
pub mod system_flag {
    pub const COMPRESSED: i32 = 0x1;
    pub const PREPARED: i32 = 0x4;
    pub const COMMIT: i32 = 0x8;
    pub const ROLLBACK: i32 = 0xC;
    pub const BORN_HOST_V6: i32 = 0x10;
    pub const STORE_HOST_V6: i32 = 0x20;
    pub const CODEC: i32 = 0x700;
    pub const LZ4: i32 = 0x100;
    pub const ZSTD: i32 = 0x200;
    pub const ZLIB: i32 = 0x300;
}

/// The properties that mean something to the broker.
pub mod property {
    pub const ID: &str = "UNIQ_KEY";
    pub const TAG: &str = "TAGS";
    pub const KEYS: &str = "KEYS";
    pub const ORDER_KEY: &str = "__SHARDINGKEY";
    pub const BORN_HOST: &str = "__BORNHOST";
    pub const WAIT: &str = "WAIT";
    pub const DELAY_LEVEL: &str = "DELAY";
    pub const DELAY_SECONDS: &str = "TIMER_DELAY_SEC";
    pub const DELAY_MS: &str = "TIMER_DELAY_MS";
    pub const DELIVER_AT_MS: &str = "TIMER_DELIVER_MS";
    pub const PRIORITY: &str = "_SYS_MSG_PRIORITY_";
    pub const HALF: &str = "TRAN_MSG";
    pub const PRODUCER_GROUP: &str = "PGROUP";
    pub const CHECK_AFTER_SECONDS: &str = "CHECK_IMMUNITY_TIME_IN_SECONDS";
    pub const CHECKS: &str = "TRANSACTION_CHECK_TIMES";
    pub const FIRST_TOPIC: &str = crate::engine::pulling::retry::FIRST_TOPIC;
    pub const FIRST_COPY: &str = "ORIGIN_MESSAGE_ID";
    pub const REPLY_TO: &str = "REPLY_TO_CLIENT";
    pub const REPLIED_AT_MS: &str = "PUSH_REPLY_TIME";
    pub const CLUSTER: &str = "CLUSTER";
    pub const REGION: &str = "MSG_REGION";
    pub const TRACE_CONTEXT: &str = "TRACE_CONTEXT";
    pub const TRACE: &str = "TRACE_ON";
    /// Names the codec of a body that is passed on compressed, as no client could undo it.
    pub const CODEC: &str = "APOGEE_CODEC";
}
