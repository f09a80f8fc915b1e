# Every API server reports the whole fleet, so each rule takes one server's view, never the sum of all.
groups:
  - name: projections-projectors
    rules:
      - alert: ProjectionLag
        expr: max by (projector) (projection_lag_seconds) > 30
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.projector }} lags by over 30 s"
          runbook: docs/how-to/runbook.md#lag

      - alert: ProjectionLagCritical
        expr: max by (projector) (projection_lag_seconds) > 300
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.projector }} lags by over 5 minutes"
          runbook: docs/how-to/runbook.md#lag

      - alert: ProjectionBacklog
        expr: max by (projector) (projection_pending_events) > 10000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 10,000 events wait for {{ $labels.projector }}"
          runbook: docs/how-to/runbook.md#lag

      - alert: ProjectionErrors
        expr: >-
          max by (projector) (sum by (projector, instance) (rate(projection_events_total{status="error"}[5m]))) > 0.1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.projector }} averages over one failed fold every 10 s"
          runbook: docs/how-to/runbook.md#a-user-is-parked

      - alert: ProjectionDeadLetters
        expr: max by (projector) (projection_dead_letters) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.projector }} has users parked behind dead letters"
          runbook: docs/how-to/runbook.md#a-user-is-parked

      - alert: ProjectionPausedAtCap
        expr: max by (projector) (projection_projector_state{state="paused_at_cap"}) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.projector }} has paused at its cap on parked keys"
          runbook: docs/how-to/runbook.md#a-bad-deploy

      - alert: ProjectionShutOut
        expr: max by (projector) (projection_projector_state{state="shut_out"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "All workers of {{ $labels.projector }} are fenced, because their version or calendar differs from the database's"
          runbook: docs/how-to/runbook.md#a-projector-is-shut-out

      - alert: ProjectionDrift
        expr: max by (projector) (projection_drift_rows) > 0
        labels: {severity: warning}
        annotations:
          summary: "Rows of {{ $labels.projector }} differ from the journal"
          runbook: docs/how-to/runbook.md#drift

  - name: projections-events
    rules:
      - alert: ProjectionRejections
        expr: max(increase(projection_rejected_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Messages were rejected in the last 15 minutes"
          runbook: docs/how-to/runbook.md#rejected-messages

      - alert: ProjectionConflicts
        expr: max(projection_conflicts) > 0
        labels: {severity: warning}
        annotations:
          summary: "Events have reused an event_id with other content"
          runbook: docs/how-to/runbook.md#conflicts

      - alert: ProjectionOldGaps
        expr: max(projection_old_gaps) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Events are missing for longer than the grace period"
          runbook: docs/how-to/runbook.md#gaps

  - name: projections-processes
    rules:
      - alert: ProjectionBridgeSilent
        expr: min by (subscription) (projection_bridge_silent_seconds) > 20
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No bridge reports for {{ $labels.subscription }}"
          runbook: docs/how-to/runbook.md#the-bridge-is-silent

      - alert: ProjectionBridgeNotPulling
        expr: >-
          max by (subscription) (projection_subscription_connected) == 0
          and min by (subscription) (projection_bridge_silent_seconds) <= 20
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The bridge runs but cannot pull from {{ $labels.subscription }}"
          runbook: docs/how-to/runbook.md#the-bridge-is-silent

      - alert: ProjectionInboxLate
        expr: max(projection_inbox_latency_seconds) > 10
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Events that an app has recorded wait in the inbox
          runbook: docs/how-to/runbook.md#the-inbox-is-held-up

      - alert: ProjectionQueueUnserved
        expr: max by (queue) (projection_queue_served) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "No worker serves the queue {{ $labels.queue }}"
          runbook: docs/how-to/runbook.md#no-worker-serves-a-queue

      - alert: ProjectionBlockedByLock
        expr: max(projection_blocking_locks) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Another session's lock holds up the service"
          runbook: docs/how-to/runbook.md#a-lock-holds-up-work

      - alert: ProjectionCannotWork
        expr: max by (projector) (projection_troubles) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.projector }} keeps failing, through no fault of an event"
          runbook: docs/how-to/runbook.md#a-projector-cannot-work

      - alert: ProjectionRebuildOwed
        expr: max by (projector) (projection_rebuild_owed) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.projector }} has outdated rows and is not being rebuilt"
          runbook: docs/how-to/runbook.md#a-rebuild-is-owed

      - alert: ProjectionTaskFailing
        expr: max(projection_failing_tasks) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A background task keeps failing"
          runbook: docs/how-to/runbook.md#background-work-is-stalled

      - alert: ProjectionErasureUnfinished
        expr: max(projection_unfinished_erasures) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "An erasure has not finished"
          runbook: docs/how-to/runbook.md#an-erasure-does-not-finish

      - alert: ProjectionBeatStopped
        expr: max(projection_beat_running) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Beat is not running"
          runbook: docs/how-to/runbook.md#beat-has-stopped

      - alert: ProjectionRedisAway
        expr: max(projection_redis_connected) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Redis does not answer"
          runbook: docs/how-to/runbook.md#redis-is-unavailable

      - alert: ProjectionDatabaseAway
        expr: max(projection_database_connected) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "PostgreSQL does not answer"
          runbook: docs/how-to/runbook.md#postgresql-is-unavailable

      - alert: ProjectionDiskFull
        expr: max(projection_disk_full) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "PostgreSQL's disk is full"
          runbook: docs/how-to/runbook.md#the-disk-is-full

      - alert: ProjectionStateUnreadable
        expr: max(projection_state_readable) == 0 and max(projection_database_connected) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "PostgreSQL answers but its metrics cannot be read, so most alerts cannot fire"
          runbook: docs/how-to/runbook.md#there-are-no-metrics

      - alert: ProjectionMetricsAbsent
        expr: absent(projection_state_readable)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No API server is being scraped, so no other alert can fire"
          runbook: docs/how-to/runbook.md#there-are-no-metrics

  - name: projections-derived
    rules:
      - alert: ProjectionDerivedLate
        expr: max by (table) (projection_derived_lag_seconds) > 300 unless max by (table) (projection_derived_paused) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} is over 5 minutes behind"
          runbook: docs/how-to/runbook.md#a-derived-table-is-late-or-stale

      - alert: ProjectionDerivedStale
        expr: max by (table) (projection_derived_dead_letters) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} has dead letters"
          runbook: docs/how-to/runbook.md#a-derived-table-is-late-or-stale

  - name: projections-reactions
    rules:
      - alert: ProjectionReactionLate
        expr: max by (reaction) (projection_reaction_oldest_seconds) > 300 unless max by (reaction) (projection_reaction_paused) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.reaction }} has had something to send for over 5 minutes"
          runbook: docs/how-to/runbook.md#a-reaction-fails

      - alert: ProjectionReactionFailing
        expr: max by (reaction) (projection_reaction_failing) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.reaction }} has kept failing for 10 minutes"
          runbook: docs/how-to/runbook.md#a-reaction-fails

      - alert: ProjectionReactionRefused
        expr: max by (reaction) (projection_reaction_dead_letters) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.reaction }} has dead letters"
          runbook: docs/how-to/runbook.md#a-reaction-fails

  - name: projections-bigquery
    rules:
      - alert: ProjectionBigQueryBacklog
        expr: max(projection_bq_overdue_rows) > 1000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 1,000 rows have waited for BigQuery for over two flush intervals"
          runbook: docs/how-to/runbook.md#bigquery

      - alert: ProjectionBigQueryFailed
        expr: max(projection_bq_failed_rows) > 10
        labels: {severity: critical}
        annotations:
          summary: "Over 10 rows have failed to reach BigQuery"
          runbook: docs/how-to/runbook.md#bigquery

      - alert: ProjectionBigQueryLate
        expr: max(projection_bq_latency_seconds) > 300
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "BigQuery is over 5 minutes behind"
          runbook: docs/how-to/runbook.md#bigquery
