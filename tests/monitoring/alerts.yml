# Each alert stays quiet while all is well or the trouble is brief, and then fires.
rule_files: [../../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{instance="mq",job="apogee"}', values: 1x4 0x9 }
      - { series: 'up{instance="mq",job="other"}', values: 0x14 }
    alert_rule_test:
      - { alertname: ApogeeDown, eval_time: 5m }
      - alertname: ApogeeDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: { instance: mq, job: apogee, severity: critical }
            exp_annotations:
              summary: mq does not answer. See its log.

  - interval: 1m
    input_series:
      - { series: 'apogee_disk_full{instance="mq"}', values: 0 0 1 }
    alert_rule_test:
      - { alertname: ApogeeDiskFull, eval_time: 1m }
      - alertname: ApogeeDiskFull
        eval_time: 2m
        exp_alerts:
          - exp_labels: { instance: mq, severity: critical }
            exp_annotations:
              summary: mq refuses sends. Let groups catch up, purge a topic or add space.

  - interval: 1m
    input_series:
      - { series: 'apogee_disk_free_bytes{instance="mq"}', values: 9000x60 9000-60x90 }
      - { series: 'apogee_disk_reserve_bytes{instance="mq"}', values: 1000x150 }
      - { series: 'apogee_lag_messages{instance="mq"}', values: 5x150 }
    alert_rule_test:
      - { alertname: ApogeeDiskFilling, eval_time: 60m }
      - alertname: ApogeeDiskFilling
        eval_time: 130m
        exp_alerts:
          - exp_labels: { instance: mq, severity: warning }
            exp_annotations:
              summary: The disk of mq fills in 4 hours at this rate. See which group is behind.

  - interval: 1m
    input_series:
      - { series: 'apogee_cleaner_failures_total{instance="mq"}', values: 3x20 4x5 }
    alert_rule_test:
      - { alertname: ApogeeCleanerFailing, eval_time: 20m }
      - alertname: ApogeeCleanerFailing
        eval_time: 22m
        exp_alerts:
          - exp_labels: { instance: mq, severity: warning }
            exp_annotations:
              summary: mq cannot give disk space back. See its log.

  - interval: 1m
    input_series:
      - { series: 'apogee_sync_duration_seconds_bucket{instance="mq",le="0.1"}', values: 0+100x20 2090+90x20 }
      - { series: 'apogee_sync_duration_seconds_bucket{instance="mq",le="1"}', values: 0+100x41 }
      - { series: 'apogee_sync_duration_seconds_bucket{instance="mq",le="+Inf"}', values: 0+100x41 }
    alert_rule_test:
      - { alertname: ApogeeDiskSlow, eval_time: 20m }
      - alertname: ApogeeDiskSlow
        eval_time: 40m
        exp_alerts:
          - exp_labels: { instance: mq, severity: warning }
            exp_annotations:
              summary: Syncs on mq take over 250 ms, and every send waits for one.

  - interval: 1m
    input_series:
      - { series: 'apogee_refused_sends_total{instance="mq",code="no_room"}', values: 0 0 1x18 1+1x20 }
    alert_rule_test:
      - { alertname: ApogeeSendsRefused, eval_time: 13m }
      - alertname: ApogeeSendsRefused
        eval_time: 40m
        exp_alerts:
          - exp_labels: { instance: mq, code: no_room, severity: warning }
            exp_annotations:
              summary: mq keeps refusing sends as no_room. The producer's error has the remedy.

  - interval: 1m
    input_series:
      - { series: 'process_open_fds{instance="mq",job="apogee"}', values: 700x10 900x10 }
      - { series: 'process_max_fds{instance="mq",job="apogee"}', values: 1024x21 }
    alert_rule_test:
      - { alertname: ApogeeFilesRunningOut, eval_time: 10m }
      - alertname: ApogeeFilesRunningOut
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: mq, job: apogee, severity: warning }
            exp_annotations:
              summary: mq is near its limit of open files. Raise it, or find who leaks connections.

  - interval: 1m
    input_series:
      - { series: 'apogee_group_oldest_unacked_age_seconds{instance="mq",group="g",topic="t"}', values: 0+60x30 }
    alert_rule_test:
      - { alertname: ApogeeGroupBehind, eval_time: 20m }
      - alertname: ApogeeGroupBehind
        eval_time: 22m
        exp_alerts:
          - exp_labels: { instance: mq, group: g, topic: t, severity: warning }
            exp_annotations:
              summary: Group g has left a message of t for over 15 minutes. Its console page shows why.

  - interval: 1m
    input_series:
      - { series: 'apogee_group_stalled{instance="mq",group="g",topic="t"}', values: 1 1 0 1x10 }
    alert_rule_test:
      - { alertname: ApogeeGroupStalled, eval_time: 6m }
      - alertname: ApogeeGroupStalled
        eval_time: 9m
        exp_alerts:
          - exp_labels: { instance: mq, group: g, topic: t, severity: warning }
            exp_annotations:
              summary: Delivery to group g is held back. Its console page has the reason.

  - interval: 1m
    input_series:
      - { series: 'apogee_group_dead_letters{instance="mq",group="g"}', values: 0x5 2x10 }
    alert_rule_test:
      - { alertname: ApogeeDeadLetters, eval_time: 10m }
      - alertname: ApogeeDeadLetters
        eval_time: 12m
        exp_alerts:
          - exp_labels: { instance: mq, group: g, severity: warning }
            exp_annotations:
              summary: Group g has dead letters. Mend the cause, then redrive or purge them.

  - interval: 1m
    input_series:
      - { series: 'apogee_topic_dropped_unread_messages_total{instance="mq",topic="t"}', values: 7x20 9x5 }
    alert_rule_test:
      - { alertname: ApogeeUnreadMessagesDropped, eval_time: 20m }
      - alertname: ApogeeUnreadMessagesDropped
        eval_time: 22m
        exp_alerts:
          - exp_labels: { instance: mq, topic: t, severity: warning }
            exp_annotations:
              summary: A limit of topic t drops unread messages. Raise it, or speed the groups up.

  - interval: 1m
    input_series:
      - { series: 'apogee_topic_stored_bytes{instance="mq",topic="t"}', values: 95x30 }
      - { series: 'apogee_topic_quota_bytes{instance="mq",topic="t"}', values: 100x30 }
      - { series: 'apogee_group_oldest_unacked_age_seconds{instance="mq",group="g",topic="t"}', values: 0x10 120x20 }
      - { series: 'apogee_topic_stored_bytes{instance="mq",topic="free"}', values: 95x30 }
      - { series: 'apogee_topic_quota_bytes{instance="mq",topic="free"}', values: 0x30 }
      - { series: 'apogee_group_oldest_unacked_age_seconds{instance="mq",group="g",topic="free"}', values: 120x30 }
    alert_rule_test:
      - { alertname: ApogeeTopicNearQuota, eval_time: 10m }
      - alertname: ApogeeTopicNearQuota
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: mq, topic: t, severity: warning }
            exp_annotations:
              summary: Topic t is near its quota while a group is behind, so its sends may soon be refused.

  - interval: 1m
    input_series:
      - { series: 'apogee_parked_transactions{instance="mq"}', values: 0x5 1x2 0x8 }
      - { series: 'apogee_overdue_transactions{instance="mq"}', values: 0x7 1x9 }
    alert_rule_test:
      - { alertname: ApogeeTransactionsUndecided, eval_time: 10m }
      - alertname: ApogeeTransactionsUndecided
        eval_time: 12m
        exp_alerts:
          - exp_labels: { instance: mq, severity: warning }
            exp_annotations:
              summary: No producer answered for some transactions on mq. Commit them or roll them back.

  - interval: 1m
    input_series:
      - { series: 'apogee_set_has_leader{instance="mq"}', values: 1 0 1 1 0x5 }
    alert_rule_test:
      - { alertname: ApogeeNoLeader, eval_time: 3m }
      - alertname: ApogeeNoLeader
        eval_time: 6m
        exp_alerts:
          - exp_labels: { instance: mq, severity: critical }
            exp_annotations:
              summary: mq knows of no leader. Its Cluster page has the reason.

  - interval: 1m
    input_series:
      - { series: 'apogee_set_member_up{instance="mq",node="2"}', values: 1 0 1 1 0x5 }
    alert_rule_test:
      - { alertname: ApogeeMemberDown, eval_time: 5m }
      - alertname: ApogeeMemberDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: { instance: mq, node: "2", severity: warning }
            exp_annotations:
              summary: Node 2 does not answer the leader, so the set can bear fewer failures. Start or replace it.

  - interval: 1m
    input_series:
      - { series: 'apogee_set_member_lag_entries{instance="mq",node="2"}', values: 50000x30 }
      - { series: 'apogee_set_member_up{instance="mq",node="2"}', values: 0x12 1x17 }
    alert_rule_test:
      - { alertname: ApogeeMemberLagging, eval_time: 15m }
      - alertname: ApogeeMemberLagging
        eval_time: 25m
        exp_alerts:
          - exp_labels: { instance: mq, node: "2", severity: warning }
            exp_annotations:
              summary: Node 2 does not keep up with the leader. Check its disk and network.
