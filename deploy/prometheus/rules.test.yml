# For `promtool test rules`. Each case stays just short of its alert's threshold for 20 minutes, then crosses it.
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: lag warns above 30 s, once for a projector whatever the types and servers
    interval: 1m
    input_series:
      - series: projection_lag_seconds{projector="stats", event_type="ItemStudied", instance="a"}
        values: 30x19 300x20
      - series: projection_lag_seconds{projector="stats", event_type="ItemRecalled", instance="b"}
        values: 30x19 31x20
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionLag}
      - {eval_time: 30m, alertname: ProjectionLagCritical}
      - eval_time: 30m
        alertname: ProjectionLag
        exp_alerts:
          - exp_labels: {projector: stats, severity: warning}
            exp_annotations:
              summary: stats lags by over 30 s
              runbook: docs/how-to/runbook.md#lag

  - name: lag is critical above 300 s
    interval: 1m
    input_series:
      - series: projection_lag_seconds{projector="stats"}
        values: 300x19 301x20
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionLagCritical}
      - eval_time: 30m
        alertname: ProjectionLagCritical
        exp_alerts:
          - exp_labels: {projector: stats, severity: critical}
            exp_annotations:
              summary: stats lags by over 5 minutes
              runbook: docs/how-to/runbook.md#lag

  - name: a backlog is over 10,000 events, and two servers do not double it
    interval: 1m
    input_series:
      - series: projection_pending_events{projector="stats", instance="a"}
        values: 10000x19 10001x20
      - series: projection_pending_events{projector="stats", instance="b"}
        values: 10000x19 10001x20
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionBacklog}
      - eval_time: 30m
        alertname: ProjectionBacklog
        exp_alerts:
          - exp_labels: {projector: stats, severity: warning}
            exp_annotations:
              summary: Over 10,000 events wait for stats
              runbook: docs/how-to/runbook.md#lag

  - name: errors add up over event types, but not over servers, and successes do not count
    interval: 1m
    input_series:
      - series: projection_events_total{projector="stats", status="error", event_type="ItemStudied", instance="a"}
        values: 0+5x39
      - series: projection_events_total{projector="stats", status="error", event_type="ItemStudied", instance="b"}
        values: 0+5x39
      - series: projection_events_total{projector="stats", status="error", event_type="ItemRecalled", instance="a"}
        values: 0x19 2+2x20
      - series: projection_events_total{projector="stats", status="success", event_type="ItemStudied", instance="a"}
        values: 0+9000x39
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionErrors}
      - eval_time: 30m
        alertname: ProjectionErrors
        exp_alerts:
          - exp_labels: {projector: stats, severity: warning}
            exp_annotations:
              summary: stats averages over one failed fold every 10 s
              runbook: docs/how-to/runbook.md#a-user-is-parked

  - name: one dead letter is enough
    interval: 1m
    input_series:
      - series: projection_dead_letters{projector="stats"}
        values: 0x19 1x20
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionDeadLetters}
      - eval_time: 30m
        alertname: ProjectionDeadLetters
        exp_alerts:
          - exp_labels: {projector: stats, severity: warning}
            exp_annotations:
              summary: stats has users parked behind dead letters
              runbook: docs/how-to/runbook.md#a-user-is-parked

  - name: a pause at the cap is critical, and an operator's is not
    interval: 1m
    input_series:
      - series: projection_projector_state{projector="stats", state="paused"}
        values: 1x19 0x20
      - series: projection_projector_state{projector="stats", state="paused_at_cap"}
        values: 0x19 1x20
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionPausedAtCap}
      - eval_time: 30m
        alertname: ProjectionPausedAtCap
        exp_alerts:
          - exp_labels: {projector: stats, severity: critical}
            exp_annotations:
              summary: stats has paused at its cap on parked keys
              runbook: docs/how-to/runbook.md#a-bad-deploy

  - name: being shut out counts only when it outlasts a deploy
    interval: 1m
    input_series:
      - series: projection_projector_state{projector="stats", state="shut_out"}
        values: 0x17 1 1 0 1x20
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionShutOut}
      - eval_time: 30m
        alertname: ProjectionShutOut
        exp_alerts:
          - exp_labels: {projector: stats, severity: critical}
            exp_annotations:
              summary: All workers of stats are fenced, because their version or calendar differs from the database's
              runbook: docs/how-to/runbook.md#a-projector-is-shut-out

  - name: one row of drift is enough
    interval: 1m
    input_series:
      - series: projection_drift_rows{projector="stats"}
        values: 0x19 1x20
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionDrift}
      - eval_time: 30m
        alertname: ProjectionDrift
        exp_alerts:
          - exp_labels: {projector: stats, severity: warning}
            exp_annotations:
              summary: Rows of stats differ from the journal
              runbook: docs/how-to/runbook.md#drift

  - name: new rejections warn, and old ones do not
    interval: 1m
    input_series:
      - series: projection_rejected_total
        values: 7x19 8x20
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionRejections}
      - eval_time: 30m
        alertname: ProjectionRejections
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Messages were rejected in the last 15 minutes
              runbook: docs/how-to/runbook.md#rejected-messages

  - name: one conflict is enough
    interval: 1m
    input_series:
      - series: projection_conflicts
        values: 0x19 1x20
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionConflicts}
      - eval_time: 30m
        alertname: ProjectionConflicts
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Events have reused an event_id with other content
              runbook: docs/how-to/runbook.md#conflicts

  - name: only gaps past the grace period warn
    interval: 1m
    input_series:
      - series: projection_gaps
        values: 5x39
      - series: projection_old_gaps
        values: 0x19 1x20
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionOldGaps}
      - eval_time: 30m
        alertname: ProjectionOldGaps
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Events are missing for longer than the grace period
              runbook: docs/how-to/runbook.md#gaps

  - name: a silent bridge raises one alert, not two
    interval: 1m
    input_series:
      - series: projection_bridge_silent_seconds{subscription="s"}
        values: 20x19 21x20
      - series: projection_subscription_connected{subscription="s"}
        values: 1x19 0x20
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionBridgeSilent}
      - {eval_time: 30m, alertname: ProjectionBridgeNotPulling}
      - eval_time: 30m
        alertname: ProjectionBridgeSilent
        exp_alerts:
          - exp_labels: {subscription: s, severity: critical}
            exp_annotations:
              summary: No bridge reports for s
              runbook: docs/how-to/runbook.md#the-bridge-is-silent

  - name: a bridge that never reported is silent
    interval: 1m
    input_series:
      - series: projection_bridge_silent_seconds{subscription="s"}
        values: _x20 Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionBridgeSilent}
      - eval_time: 30m
        alertname: ProjectionBridgeSilent
        exp_alerts:
          - exp_labels: {subscription: s, severity: critical}
            exp_annotations:
              summary: No bridge reports for s
              runbook: docs/how-to/runbook.md#the-bridge-is-silent

  - name: a bridge that reports a problem is not silent
    interval: 1m
    input_series:
      - series: projection_bridge_silent_seconds{subscription="s"}
        values: 2x39
      - series: projection_subscription_connected{subscription="s"}
        values: 1x19 0x20
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionBridgeNotPulling}
      - {eval_time: 30m, alertname: ProjectionBridgeSilent}
      - eval_time: 30m
        alertname: ProjectionBridgeNotPulling
        exp_alerts:
          - exp_labels: {subscription: s, severity: critical}
            exp_annotations:
              summary: The bridge runs but cannot pull from s
              runbook: docs/how-to/runbook.md#the-bridge-is-silent

  - name: a queue without a worker is named
    interval: 1m
    input_series:
      - series: projection_queue_served{queue="cache"}
        values: 1x39
      - series: projection_queue_served{queue="stats"}
        values: 1x19 0x20
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionQueueUnserved}
      - eval_time: 30m
        alertname: ProjectionQueueUnserved
        exp_alerts:
          - exp_labels: {queue: stats, severity: warning}
            exp_annotations:
              summary: No worker serves the queue stats
              runbook: docs/how-to/runbook.md#no-worker-serves-a-queue

  - name: beat may restart, but not stay away
    interval: 1m
    input_series:
      - series: projection_beat_running
        values: 1x17 0 0 1 0x20
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionBeatStopped}
      - eval_time: 30m
        alertname: ProjectionBeatStopped
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Beat is not running
              runbook: docs/how-to/runbook.md#beat-has-stopped

  - name: Redis is away
    interval: 1m
    input_series:
      - series: projection_redis_connected
        values: 1x19 0x20
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionRedisAway}
      - eval_time: 30m
        alertname: ProjectionRedisAway
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Redis does not answer
              runbook: docs/how-to/runbook.md#redis-is-unavailable

  - name: PostgreSQL being away raises one alert, not two
    interval: 1m
    input_series:
      - series: projection_database_connected
        values: 1x19 0x20
      - series: projection_state_readable
        values: 1x19 0x20
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionDatabaseAway}
      - {eval_time: 30m, alertname: ProjectionStateUnreadable}
      - eval_time: 30m
        alertname: ProjectionDatabaseAway
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: PostgreSQL does not answer
              runbook: docs/how-to/runbook.md#postgresql-is-unavailable

  - name: ProjectionDiskFull waits for a minute
    interval: 1m
    input_series:
      - series: projection_disk_full
        values: 0x19 1x20
    alert_rule_test:
      - {eval_time: 20m, alertname: ProjectionDiskFull}
      - eval_time: 30m
        alertname: ProjectionDiskFull
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: PostgreSQL's disk is full
              runbook: docs/how-to/runbook.md#the-disk-is-full

  - name: PostgreSQL answers but cannot be read
    interval: 1m
    input_series:
      - series: projection_database_connected
        values: 1x39
      - series: projection_state_readable
        values: 1x19 0x20
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionStateUnreadable}
      - {eval_time: 30m, alertname: ProjectionDatabaseAway}
      - eval_time: 30m
        alertname: ProjectionStateUnreadable
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: PostgreSQL answers but its metrics cannot be read, so most alerts cannot fire
              runbook: docs/how-to/runbook.md#there-are-no-metrics

  - name: a scrape that fails is noticed
    interval: 1m
    input_series:
      - series: projection_state_readable
        values: 1x19 stale
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionMetricsAbsent}
      - eval_time: 30m
        alertname: ProjectionMetricsAbsent
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No API server is being scraped, so no other alert can fire
              runbook: docs/how-to/runbook.md#there-are-no-metrics

  - name: only overdue rows are a backlog for BigQuery
    interval: 1m
    input_series:
      - series: projection_bq_pending_rows
        values: 50000x39
      - series: projection_bq_overdue_rows
        values: 1000x19 1001x20
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionBigQueryBacklog}
      - eval_time: 30m
        alertname: ProjectionBigQueryBacklog
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Over 1,000 rows have waited for BigQuery for over two flush intervals
              runbook: docs/how-to/runbook.md#bigquery

  - name: over 10 failed rows are critical
    interval: 1m
    input_series:
      - series: projection_bq_failed_rows
        values: 10x19 11x20
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionBigQueryFailed}
      - eval_time: 30m
        alertname: ProjectionBigQueryFailed
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Over 10 rows have failed to reach BigQuery
              runbook: docs/how-to/runbook.md#bigquery

  - name: BigQuery is late after 5 minutes
    interval: 1m
    input_series:
      - series: projection_bq_latency_seconds
        values: 300x19 301x20
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionBigQueryLate}
      - eval_time: 30m
        alertname: ProjectionBigQueryLate
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: BigQuery is over 5 minutes behind
              runbook: docs/how-to/runbook.md#bigquery

  - name: ProjectionBlockedByLock waits for 2 minutes
    interval: 1m
    input_series:
      - series: projection_blocking_locks
        values: 0x19 1x20
    alert_rule_test:
      - {eval_time: 21m, alertname: ProjectionBlockedByLock}
      - eval_time: 35m
        alertname: ProjectionBlockedByLock
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Another session's lock holds up the service
              runbook: docs/how-to/runbook.md#a-lock-holds-up-work

  - name: ProjectionCannotWork waits for 2 minutes
    interval: 1m
    input_series:
      - series: projection_troubles{projector="stats"}
        values: 0x19 1x20
    alert_rule_test:
      - {eval_time: 21m, alertname: ProjectionCannotWork}
      - eval_time: 35m
        alertname: ProjectionCannotWork
        exp_alerts:
          - exp_labels: {projector: stats, severity: warning}
            exp_annotations:
              summary: stats keeps failing, through no fault of an event
              runbook: docs/how-to/runbook.md#a-projector-cannot-work

  - name: ProjectionRebuildOwed waits for 5 minutes
    interval: 1m
    input_series:
      - series: projection_rebuild_owed{projector="stats"}
        values: 0x19 1x20
    alert_rule_test:
      - {eval_time: 24m, alertname: ProjectionRebuildOwed}
      - eval_time: 35m
        alertname: ProjectionRebuildOwed
        exp_alerts:
          - exp_labels: {projector: stats, severity: warning}
            exp_annotations:
              summary: stats has outdated rows and is not being rebuilt
              runbook: docs/how-to/runbook.md#a-rebuild-is-owed

  - name: ProjectionTaskFailing waits for 10 minutes
    interval: 1m
    input_series:
      - series: projection_failing_tasks
        values: 0x19 1x20
    alert_rule_test:
      - {eval_time: 29m, alertname: ProjectionTaskFailing}
      - eval_time: 35m
        alertname: ProjectionTaskFailing
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A background task keeps failing
              runbook: docs/how-to/runbook.md#background-work-is-stalled

  - name: ProjectionErasureUnfinished waits for 10 minutes
    interval: 1m
    input_series:
      - series: projection_unfinished_erasures
        values: 0x19 1x20
    alert_rule_test:
      - {eval_time: 29m, alertname: ProjectionErasureUnfinished}
      - eval_time: 35m
        alertname: ProjectionErasureUnfinished
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: An erasure has not finished
              runbook: docs/how-to/runbook.md#an-erasure-does-not-finish

  - name: ProjectionReactionLate names the reaction
    interval: 1m
    input_series:
      - series: projection_reaction_oldest_seconds{reaction="milestones"}
        values: 0x19 400x20
    alert_rule_test:
      - {eval_time: 20m, alertname: ProjectionReactionLate}
      - eval_time: 35m
        alertname: ProjectionReactionLate
        exp_alerts:
          - exp_labels: {reaction: milestones, severity: warning}
            exp_annotations:
              summary: milestones has had something to send for over 5 minutes
              runbook: docs/how-to/runbook.md#a-reaction-fails

  - name: ProjectionReactionFailing names the reaction
    interval: 1m
    input_series:
      - series: projection_reaction_failing{reaction="milestones"}
        values: 0x19 1x20
    alert_rule_test:
      - {eval_time: 29m, alertname: ProjectionReactionFailing}
      - eval_time: 35m
        alertname: ProjectionReactionFailing
        exp_alerts:
          - exp_labels: {reaction: milestones, severity: warning}
            exp_annotations:
              summary: milestones has kept failing for 10 minutes
              runbook: docs/how-to/runbook.md#a-reaction-fails

  - name: ProjectionDerivedLate names the table, unless it is paused
    interval: 1m
    input_series:
      - series: projection_derived_lag_seconds{table="badges"}
        values: 0+60x20
      - series: projection_derived_paused{table="badges"}
        values: 0x12 1x7
    alert_rule_test:
      - {eval_time: 5m, alertname: ProjectionDerivedLate}
      - eval_time: 10m
        alertname: ProjectionDerivedLate
        exp_alerts:
          - exp_labels: {table: badges, severity: warning}
            exp_annotations:
              summary: badges is over 5 minutes behind
              runbook: docs/how-to/runbook.md#a-derived-table-is-late-or-stale
      - {eval_time: 18m, alertname: ProjectionDerivedLate}

  - name: ProjectionDerivedStale names the table
    interval: 1m
    input_series:
      - series: projection_derived_dead_letters{table="badges"}
        values: 0x19 1x20
    alert_rule_test:
      - {eval_time: 19m, alertname: ProjectionDerivedStale}
      - eval_time: 35m
        alertname: ProjectionDerivedStale
        exp_alerts:
          - exp_labels: {table: badges, severity: warning}
            exp_annotations:
              summary: badges has dead letters
              runbook: docs/how-to/runbook.md#a-derived-table-is-late-or-stale

  - name: ProjectionInboxLate ignores one slow transaction
    interval: 1m
    input_series:
      - series: projection_inbox_latency_seconds
        values: 0 3600 0 0 0 60+60x10
    alert_rule_test:
      - {eval_time: 3m, alertname: ProjectionInboxLate}
      - eval_time: 8m
        alertname: ProjectionInboxLate
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Events that an app has recorded wait in the inbox
              runbook: docs/how-to/runbook.md#the-inbox-is-held-up

  - name: ProjectionReactionRefused names the reaction
    interval: 1m
    input_series:
      - series: projection_reaction_dead_letters{reaction="milestones"}
        values: 0x19 1x20
    alert_rule_test:
      - {eval_time: 20m, alertname: ProjectionReactionRefused}
      - eval_time: 35m
        alertname: ProjectionReactionRefused
        exp_alerts:
          - exp_labels: {reaction: milestones, severity: warning}
            exp_annotations:
              summary: milestones has dead letters
              runbook: docs/how-to/runbook.md#a-reaction-fails
