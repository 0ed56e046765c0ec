# Example Prometheus alerts for brokers scraped as the job "apogee". docs/metrics.md explains them.
groups:
  - name: apogee-broker
    rules:
      - alert: ApogeeDown
        expr: up{job="apogee"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer. See its log."

      - alert: ApogeeDiskFull
        expr: apogee_disk_full == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} refuses sends. Let groups catch up, purge a topic or add space."

      - alert: ApogeeDiskFilling
        expr: predict_linear(apogee_disk_free_bytes[1h], 4 * 3600) < apogee_disk_reserve_bytes and apogee_lag_messages > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The disk of {{ $labels.instance }} fills in 4 hours at this rate. See which group is behind."

      - alert: ApogeeCleanerFailing
        expr: increase(apogee_cleaner_failures_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot give disk space back. See its log."

      - alert: ApogeeDiskSlow
        expr: histogram_quantile(0.99, rate(apogee_sync_duration_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Syncs on {{ $labels.instance }} take over 250 ms, and every send waits for one."

      - alert: ApogeeSendsRefused
        expr: rate(apogee_refused_sends_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps refusing sends as {{ $labels.code }}. The producer's error has the remedy."

      - alert: ApogeeFilesRunningOut
        expr: process_open_fds{job="apogee"} > 0.8 * process_max_fds
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is near its limit of open files. Raise it, or find who leaks connections."

  - name: apogee-messages
    rules:
      - alert: ApogeeGroupBehind
        expr: apogee_group_oldest_unacked_age_seconds > 900
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Group {{ $labels.group }} has left a message of {{ $labels.topic }} for over 15 minutes. Its console page shows why."

      - alert: ApogeeGroupStalled
        expr: apogee_group_stalled == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Delivery to group {{ $labels.group }} is held back. Its console page has the reason."

      - alert: ApogeeDeadLetters
        expr: apogee_group_dead_letters > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Group {{ $labels.group }} has dead letters. Mend the cause, then redrive or purge them."

      - alert: ApogeeUnreadMessagesDropped
        expr: increase(apogee_topic_dropped_unread_messages_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A limit of topic {{ $labels.topic }} drops unread messages. Raise it, or speed the groups up."

      - alert: ApogeeTopicNearQuota
        expr: apogee_topic_stored_bytes > 0.9 * (apogee_topic_quota_bytes > 0) and on (instance, topic) apogee_group_oldest_unacked_age_seconds > 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Topic {{ $labels.topic }} is near its quota while a group is behind, so its sends may soon be refused."

      - alert: ApogeeTransactionsUndecided
        expr: apogee_parked_transactions + apogee_overdue_transactions > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "No producer answered for some transactions on {{ $labels.instance }}. Commit them or roll them back."

  - name: apogee-replica-set
    rules:
      - alert: ApogeeNoLeader
        expr: apogee_set_has_leader == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} knows of no leader. Its Cluster page has the reason."

      - alert: ApogeeMemberDown
        expr: apogee_set_member_up == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Node {{ $labels.node }} does not answer the leader, so the set can bear fewer failures. Start or replace it."

      - alert: ApogeeMemberLagging
        expr: apogee_set_member_lag_entries > 10000 and apogee_set_member_up == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Node {{ $labels.node }} does not keep up with the leader. Check its disk and network."
