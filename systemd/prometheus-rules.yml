# Example rules for Prometheus. They assume that every node is scraped in a job called twinlog.
# With several pairs, give each pair's targets a label `pair`.
groups:
  - name: twinlog
    rules:
      - alert: TwinlogDown
        expr: up{job="twinlog"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The twinlog daemon at {{ $labels.instance }} does not answer"

      - alert: TwinlogNotOnePrimary
        expr: sum by (pair) (twinlog_takes_writes) != 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} nodes are known to take writes; run twinlog status on each"

      - alert: TwinlogFailed
        expr: twinlog_health{health="failed"} == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Replication has stopped; run twinlog status on {{ $labels.node }}"

      - alert: TwinlogProblem
        expr: twinlog_alert{severity!="info"} == 1
        annotations:
          summary: "{{ $labels.code }} on {{ $labels.node }}; run twinlog alerts"

      - alert: TwinlogFailoverWouldLoseChanges
        expr: twinlog_failover_loss_seconds > 60
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "By {{ $labels.node }}, a failover would lose {{ $value | humanizeDuration }} of changes"

      - alert: TwinlogNotReadyToSwitch
        expr: twinlog_switch_ready == 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "A switchover is not possible; run twinlog status on {{ $labels.node }}"

      # 10 GiB is the default journal_limit, and the default spill_limit.
      - alert: TwinlogJournalFillingUp
        expr: predict_linear(twinlog_journal_bytes[30m], 3600) > 10 * 2 ^ 30
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The journal of {{ $labels.group }} on {{ $labels.node }} will be full within an hour"

      - alert: TwinlogSpillFillingUp
        expr: twinlog_spill_bytes > 8 * 2 ^ 30
        labels: { severity: warning }
        annotations:
          summary: "The spill queues of {{ $labels.group }} on {{ $labels.node }} are nearly full"

      - alert: TwinlogAuditsOverdue
        expr: time() - twinlog_audit_interval_start_timestamp_seconds > 86400
        labels: { severity: warning }
        annotations:
          summary: "No scheduled audit of {{ $labels.group }} has ended on {{ $labels.node }} for a day"

      - alert: TwinlogRehearsalFailed
        expr: twinlog_last_rehearsal_passed == 0
        labels: { severity: warning }
        annotations:
          summary: "The last rehearsal on {{ $labels.node }} has failed; run it again there, and read its output"
