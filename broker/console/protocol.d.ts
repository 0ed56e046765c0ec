// The parts of `apogee.v1` that the console uses, as JSON has them. Only the type checker reads this.

/** A 64-bit number in decimal. */
type Long = string;

interface Calls {
  "Admin/GetStatus": BrokerStatus;
  "Admin/GetTrend": Trend;
  "Admin/ListTopics": { topics: Topic[] };
  "Admin/GetTopic": Topic;
  "Admin/CreateTopic": Topic;
  "Admin/PurgeTopic": { messages: Long };
  "Admin/DeleteTopic": object;
  "Admin/ListGroups": { groups: ListedGroup[] };
  "Admin/GetGroup": Group;
  "Admin/ListUnacked": UnackedList;
  "Admin/Seek": Group;
  "Admin/DeleteGroup": object;
  "Admin/FindMessages": { messages: Found[] };
  "Admin/ListTimers": { pending: Long; timers: Timer[] };
  "Admin/CancelTimer": object;
  "Admin/ListTransactions": { open: Long; parked: Long; transactions: OpenTransaction[] };
  "Admin/Recheck": object;
  "Admin/ListDeadLetters": { total: Long; letters: StoredMessage[]; nextOffset?: Long };
  "Admin/Redrive": {
    redriven: Long;
    skipped: { id: string; reason: string }[];
    skippedCount: Long;
  };
  "Admin/PurgeDeadLetters": { messages: Long };
  "Cluster/GetCluster": ClusterStatus;
  "Cluster/HandOver": ClusterStatus;
  "Broker/Describe": object;
  "Broker/Send": { placements: { number: Long }[] };
  "Broker/Decide": { refusals: { error: { message: string } }[] };
}

interface ApiError {
  message: string;
  code?: string;
  leaderHttpAddress?: string;
  httpAddress?: string;
}

interface ClusterStatus {
  set: string;
  node: Long;
  leader: Long;
  term: Long;
  nodes: NodeStatus[];
  problem: string;
}

interface NodeStatus {
  node: Long;
  address: string;
  role: string;
  up: boolean;
  problem: string;
  entries?: Long;
  lagEntries?: Long;
  httpAddress: string;
  version: string;
}

interface BrokerStatus {
  version: string;
  nowMs: Long;
  uptimeMs: Long;
  syncFlush: boolean;
  topics: Long;
  groups: Long;
  pendingTimers: Long;
  openTransactions: Long;
  parkedTransactions: Long;
  overdueTransactions: Long;
  disk: { storedBytes: Long; freeBytes: Long; reserveBytes: Long; short: boolean; full: boolean };
}

interface Trend {
  nowMs: Long;
  samples: Sample[];
}

interface Sample {
  timeMs: Long;
  flow?: { sentRate: number; ackedRate: number; failedRate: number; lag: Long };
  sentBytesRate: number;
  sendP99Us?: number;
  syncP99Us?: number;
  storedBytes: Long;
  freeBytes: Long;
}

interface Topic {
  name: string;
  settings: { queues: number; ttlMs: Long; deadLetterExpired: boolean; dedupWindowMs: Long };
  messages: Long;
  pendingTimers: Long;
  openTransactions: Long;
  groups: string[];
  queues: { queue: number; lowOffset: Long; endOffset: Long }[];
  storedBytes: Long;
  droppedUnread: Long;
  retention: { retentionMs: Long; maxAgeMs?: Long; maxBytes?: Long; quotaBytes?: Long };
  sent: Long;
  sendRate: number;
}

interface ListedGroup {
  name: string;
  subscriptions: ListedSubscription[];
  deadLetters: Long;
  ackRate: number;
}

interface Group extends ListedGroup {
  settings: { order: string; leaseMs: Long; maxAttempts: number; backoffMs: Long[] };
  subscriptions: Subscription[];
}

interface ListedSubscription {
  topic: string;
  lag: Long;
  lagAtLeast: boolean;
  leased: Long;
  retrying: Long;
  stalled: string;
  members: { client: string; address: string; leased: Long }[];
  oldestAgeMs: Long;
}

interface Subscription extends ListedSubscription {
  member: string;
  filter?: { tags?: string; tagPattern?: string; sql?: string };
  expired: Long;
  droppedUnread: Long;
  oldestHeld: { id: string; queue: number; holder: string; ageMs: Long; attempt: number }[];
  queues: { queue: number; offset: Long; endOffset: Long }[];
}

interface UnackedList {
  oldest: Unacked[];
  stuckKeys: { first: Unacked; waiting: Long; waitingAtLeast: boolean }[];
}

interface Unacked {
  message: StoredMessage;
  failures: number;
  retryAtMs: Long;
  holder: string;
}

interface StoredMessage {
  topic: string;
  queue: number;
  offset: Long;
  id: string;
  storedAtMs: Long;
  message: {
    body: string;
    tag: string;
    keys: string[];
    orderKey: string;
    properties: Record<string, string>;
    priority?: number;
    codec: string;
    bornHost: string;
    origin?: { topic: string; group: string; attempts: number; reason: string };
  };
}

interface Found {
  message: StoredMessage;
  state: string;
  dueAtMs: Long;
  groups: { group: string; member: string; fate: string; failedAtMs: Long[]; holder: string }[];
}

interface Timer {
  message: StoredMessage;
  dueAtMs: Long;
}

interface OpenTransaction {
  transaction: Long;
  producerGroup: string;
  checks: number;
  parked: boolean;
  message: StoredMessage;
}
