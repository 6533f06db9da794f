# Each test has a cluster `main` that is in trouble, and most have a cluster `fine` that only looks like it.
rule_files: [../../charts/eddyline/files/alerts.yaml]

tests:
  - name: a node that stays down, beside one that restarts and a target that is no node
    interval: 1m
    input_series:
      - series: up{namespace="data", eddyline_cluster="main", pod="a"}
        values: 0x20
      - series: up{namespace="data", eddyline_cluster="fine", pod="b"}
        values: 1x8 0x4 1x8
      - series: up{namespace="data", pod="postgres"}
        values: 0x20
    alert_rule_test:
      - {eval_time: 9m, alertname: EddylineNodeDown}
      - eval_time: 12m
        alertname: EddylineNodeDown
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, eddyline_cluster: main, pod: a}
            exp_annotations: {summary: Prometheus cannot scrape data/a.}

  - name: probes do not hide failed appends, and neither they nor client errors count
    interval: 1m
    input_series:
      - series: eddyline_requests_total{namespace="data", eddyline_cluster="main", operation="appendToStream", code="unavailable"}
        values: 0+1x20
      - series: eddyline_requests_total{namespace="data", eddyline_cluster="main", operation="query", code="ok"}
        values: 0+3x20
      - series: eddyline_requests_total{namespace="data", eddyline_cluster="main", operation="readiness", code="ok"}
        values: 0+100x20
      - series: eddyline_requests_total{namespace="data", eddyline_cluster="fine", operation="query", code="invalid_query"}
        values: 0+100x20
      - series: eddyline_requests_total{namespace="data", eddyline_cluster="fine", operation="readiness", code="unavailable"}
        values: 0+100x20
    alert_rule_test:
      - {eval_time: 9m, alertname: EddylineRequestsFailing}
      - eval_time: 15m
        alertname: EddylineRequestsFailing
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, eddyline_cluster: main}
            exp_annotations: {summary: 25% of the writes and queries to data/main fail.}

  - name: the very first damaged read fires, the alert ends, and the second fires again
    interval: 1m
    input_series:
      - series: eddyline_requests_total{namespace="data", eddyline_cluster="main", operation="query", code="data_damaged"}
        values: _x10 1x40 2x10
    alert_rule_test:
      - {eval_time: 9m, alertname: EddylineDataUnreadable}
      - eval_time: 11m
        alertname: EddylineDataUnreadable
        exp_alerts: &damaged
          - exp_labels: {severity: critical, namespace: data, eddyline_cluster: main, code: data_damaged}
            exp_annotations: {summary: Requests to data/main fail with data_damaged.}
      - {eval_time: 30m, alertname: EddylineDataUnreadable}
      - {eval_time: 55m, alertname: EddylineDataUnreadable, exp_alerts: *damaged}

  - name: a gap in the scrapes does not revive an old error
    interval: 1m
    input_series:
      - series: eddyline_requests_total{namespace="data", eddyline_cluster="fine", operation="query", code="key_unavailable"}
        values: 1x29 stale _x19 1x20
    alert_rule_test:
      - {eval_time: 55m, alertname: EddylineDataUnreadable}

  - name: half of the appends turned away, beside one in a hundred
    interval: 1m
    input_series:
      - series: eddyline_requests_total{namespace="data", eddyline_cluster="main", operation="appendToStream", code="overloaded"}
        values: 0+50x20
      - series: eddyline_requests_total{namespace="data", eddyline_cluster="main", operation="append", code="ok"}
        values: 0+50x20
      - series: eddyline_requests_total{namespace="data", eddyline_cluster="fine", operation="append", code="overloaded"}
        values: 0+1x20
      - series: eddyline_requests_total{namespace="data", eddyline_cluster="fine", operation="append", code="ok"}
        values: 0+99x20
    alert_rule_test:
      - {eval_time: 14m, alertname: EddylineOverloaded}
      - eval_time: 20m
        alertname: EddylineOverloaded
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, eddyline_cluster: main}
            exp_annotations: {summary: data/main turns away 50% of its appends.}

  - name: one log write in ten is slow, beside one in a thousand
    interval: 1m
    input_series:
      - series: eddyline_log_write_seconds_bucket{namespace="data", eddyline_cluster="main", le="1.024"}
        values: 0+900x20
      - series: eddyline_log_write_seconds_bucket{namespace="data", eddyline_cluster="main", le="4.096"}
        values: 0+1000x20
      - series: eddyline_log_write_seconds_bucket{namespace="data", eddyline_cluster="main", le="+Inf"}
        values: 0+1000x20
      - series: eddyline_log_write_seconds_bucket{namespace="data", eddyline_cluster="fine", le="1.024"}
        values: 0+999x20
      - series: eddyline_log_write_seconds_bucket{namespace="data", eddyline_cluster="fine", le="4.096"}
        values: 0+1000x20
      - series: eddyline_log_write_seconds_bucket{namespace="data", eddyline_cluster="fine", le="+Inf"}
        values: 0+1000x20
    alert_rule_test:
      - {eval_time: 14m, alertname: EddylineLogWritesSlow}
      - eval_time: 20m
        alertname: EddylineLogWritesSlow
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, eddyline_cluster: main}
            exp_annotations: {summary: The slowest 1% of log writes in data/main take over 2 s.}

  - name: every node reports the backlog, which is neither added up nor alerted twice
    interval: 1m
    input_series:
      - series: eddyline_backlog_age_seconds{namespace="data", eddyline_cluster="main", pod="a"}
        values: 0+60x50
      - series: eddyline_backlog_age_seconds{namespace="data", eddyline_cluster="main", pod="b"}
        values: 0+60x50
    alert_rule_test:
      - {eval_time: 40m, alertname: EddylineBacklogOld}
      - eval_time: 45m
        alertname: EddylineBacklogOld
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, eddyline_cluster: main}
            exp_annotations: {summary: Rows in data/main have awaited conversion for 45m 0s.}

  - name: jobs that keep failing, beside one failure and revoked leases
    interval: 1m
    input_series:
      - series: eddyline_compaction_jobs_total{namespace="data", eddyline_cluster="main", kind="convert", outcome="failed"}
        values: 0+1x25
      - series: eddyline_compaction_jobs_total{namespace="data", eddyline_cluster="fine", kind="convert", outcome="failed"}
        values: 0 1x24
      - series: eddyline_compaction_jobs_total{namespace="data", eddyline_cluster="fine", kind="merge", outcome="revoked"}
        values: 0+1x25
    alert_rule_test:
      - {eval_time: 19m, alertname: EddylineCompactionFailing}
      - eval_time: 25m
        alertname: EddylineCompactionFailing
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, eddyline_cluster: main, kind: convert}
            exp_annotations: {summary: "In data/main, convert jobs keep failing."}

  - name: one node refuses a file until it is corrected
    interval: 1m
    input_series:
      - series: eddyline_invalid_config_files{namespace="data", eddyline_cluster="main", pod="a"}
        values: 1x7 0x5
      - series: eddyline_invalid_config_files{namespace="data", eddyline_cluster="main", pod="b"}
        values: 0x12
    alert_rule_test:
      - {eval_time: 4m, alertname: EddylineConfigInvalid}
      - eval_time: 6m
        alertname: EddylineConfigInvalid
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, eddyline_cluster: main}
            exp_annotations: {summary: "Nodes of data/main refuse their new settings, tokens or certificate."}
      - {eval_time: 9m, alertname: EddylineConfigInvalid}

  - name: no ready stream server, beside workers at zero and the stale figures of a former leader
    interval: 1m
    input_series:
      - series: eddyline_operator_leader{namespace="system", pod="leader"}
        values: 1x20
      - series: eddyline_operator_leader{namespace="system", pod="former"}
        values: 0x20
      - series: eddyline_operator_replicas{namespace="system", pod="leader", cluster_namespace="data", eddyline_cluster="main", role="stream-server", state="desired"}
        values: 2x20
      - series: eddyline_operator_replicas{namespace="system", pod="leader", cluster_namespace="data", eddyline_cluster="main", role="stream-server", state="ready"}
        values: 0x20
      - series: eddyline_operator_replicas{namespace="system", pod="leader", cluster_namespace="data", eddyline_cluster="fine", role="compaction-worker", state="desired"}
        values: 0x20
      - series: eddyline_operator_replicas{namespace="system", pod="leader", cluster_namespace="data", eddyline_cluster="fine", role="compaction-worker", state="ready"}
        values: 0x20
      - series: eddyline_operator_replicas{namespace="system", pod="former", cluster_namespace="data", eddyline_cluster="fine", role="stream-server", state="desired"}
        values: 2x20
      - series: eddyline_operator_replicas{namespace="system", pod="former", cluster_namespace="data", eddyline_cluster="fine", role="stream-server", state="ready"}
        values: 0x20
    alert_rule_test:
      - {eval_time: 4m, alertname: EddylineClusterDown}
      - eval_time: 6m
        alertname: EddylineClusterDown
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, eddyline_cluster: main}
            exp_annotations: {summary: No stream server of data/main is ready.}
      - {eval_time: 14m, alertname: EddylineReplicasMissing}
      - eval_time: 16m
        alertname: EddylineReplicasMissing
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, eddyline_cluster: main, role: stream-server}
            exp_annotations: {summary: data/main lacks 2 of its stream-server pods.}
      - {eval_time: 16m, alertname: EddylineOperatorDown}

  - name: the operator stops leading, and then disappears
    interval: 1m
    input_series:
      - series: eddyline_operator_leader{namespace="system", pod="a"}
        values: 1x4 0x15 stale
    alert_rule_test:
      - {eval_time: 14m, alertname: EddylineOperatorDown}
      - eval_time: 16m
        alertname: EddylineOperatorDown
        exp_alerts: &leaderless
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No Eddyline operator leads.}
      - {eval_time: 30m, alertname: EddylineOperatorDown, exp_alerts: *leaderless}

  - name: errors that backed off to one in five minutes, beside a single one
    interval: 1m
    input_series:
      - series: eddyline_operator_reconciles_total{namespace="system", kind="Table", outcome="error"}
        values: 0 1x4 2x4 3x4 4x4 5x4
      - series: eddyline_operator_reconciles_total{namespace="system", kind="Stream", outcome="error"}
        values: 0 1x24
    alert_rule_test:
      - {eval_time: 19m, alertname: EddylineReconcileFailing}
      - eval_time: 25m
        alertname: EddylineReconcileFailing
        exp_alerts:
          - exp_labels: {severity: warning, namespace: system, kind: Table}
            exp_annotations: {summary: The operator in system keeps failing to reconcile Table resources.}

  - name: outages that last, beside a blip and a standby with an old view
    interval: 1m
    input_series:
      - series: eddyline_operator_leader{namespace="system", pod="leader"}
        values: 1x180
      - series: eddyline_operator_leader{namespace="system", pod="standby"}
        values: 0x180
      - series: eddyline_operator_condition{namespace="system", pod="leader", cluster_namespace="data", eddyline_cluster="main", condition="CatalogAvailable"}
        values: 0x10 1x10
      - series: eddyline_operator_condition{namespace="system", pod="leader", cluster_namespace="data", eddyline_cluster="main", condition="StoreAvailable"}
        values: 1x10 0x10
      - series: eddyline_operator_condition{namespace="system", pod="leader", cluster_namespace="data", eddyline_cluster="fine", condition="CatalogAvailable"}
        values: 1x4 0 1x15
      - series: eddyline_operator_condition{namespace="system", pod="standby", cluster_namespace="data", eddyline_cluster="fine", condition="StoreAvailable"}
        values: 0x20
    alert_rule_test:
      - {eval_time: 1m, alertname: EddylineCatalogUnavailable}
      - eval_time: 5m
        alertname: EddylineCatalogUnavailable
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, eddyline_cluster: main}
            exp_annotations: {summary: "Servers of data/main cannot use PostgreSQL."}
      - {eval_time: 5m, alertname: EddylineStoreUnavailable}
      - {eval_time: 15m, alertname: EddylineCatalogUnavailable}
      - eval_time: 15m
        alertname: EddylineStoreUnavailable
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, eddyline_cluster: main}
            exp_annotations: {summary: "Servers of data/main cannot use the store."}

  - name: invalid resources, beside a paused one and a rollout that ends
    interval: 1m
    input_series:
      - series: eddyline_operator_leader{namespace="system", pod="leader"}
        values: 1x180
      - series: eddyline_operator_leader{namespace="system", pod="standby"}
        values: 0x180
      - series: eddyline_operator_unready_resources{namespace="system", pod="leader", cluster_namespace="data", kind="Table", reason="Invalid"}
        values: 2x30
      - series: eddyline_operator_unready_resources{namespace="system", pod="leader", cluster_namespace="data", kind="Table", reason="Paused"}
        values: 1x30
      - series: eddyline_operator_unready_resources{namespace="system", pod="leader", cluster_namespace="data", kind="EddylineCluster", reason="RollingOut"}
        values: 1x8
    alert_rule_test:
      - {eval_time: 14m, alertname: EddylineSpecNotInForce}
      - eval_time: 20m
        alertname: EddylineSpecNotInForce
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, kind: Table, reason: Invalid}
            exp_annotations: {summary: "In data, 2 of kind Table report Invalid."}

  - name: a canary that is rolled back, beside one that is promoted
    interval: 1m
    input_series:
      - series: eddyline_operator_leader{namespace="system", pod="leader"}
        values: 1x180
      - series: eddyline_operator_leader{namespace="system", pod="standby"}
        values: 0x180
      - series: eddyline_operator_canary_phase{namespace="system", pod="leader", cluster_namespace="data", eddyline_cluster="main", phase="RolledBack"}
        values: 0x5 1x10
      - series: eddyline_operator_canary_phase{namespace="system", pod="leader", cluster_namespace="data", eddyline_cluster="fine", phase="RolledBack"}
        values: 0x15
      - series: eddyline_operator_canary_phase{namespace="system", pod="leader", cluster_namespace="data", eddyline_cluster="fine", phase="Promoted"}
        values: 1x15
    alert_rule_test:
      - {eval_time: 4m, alertname: EddylineSettingsRolledBack}
      - eval_time: 8m
        alertname: EddylineSettingsRolledBack
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, eddyline_cluster: main}
            exp_annotations: {summary: "The new settings of data/main were rolled back."}

  - name: backups that keep being due and never end, beside one that takes an hour
    interval: 1m
    input_series:
      - series: eddyline_operator_leader{namespace="system", pod="leader"}
        values: 1x180
      - series: eddyline_operator_leader{namespace="system", pod="standby"}
        values: 0x180
      - series: eddyline_operator_backup_timestamp_seconds{namespace="system", pod="leader", cluster_namespace="data", eddyline_cluster="main", event="scheduled"}
        values: 60+60x180
      - series: eddyline_operator_backup_timestamp_seconds{namespace="system", pod="leader", cluster_namespace="data", eddyline_cluster="main", event="completed"}
        values: 0x180
      - series: eddyline_operator_backup_timestamp_seconds{namespace="system", pod="leader", cluster_namespace="data", eddyline_cluster="fine", event="scheduled"}
        values: 60x180
      - series: eddyline_operator_backup_timestamp_seconds{namespace="system", pod="leader", cluster_namespace="data", eddyline_cluster="fine", event="completed"}
        values: 0x60 3660x120
    alert_rule_test:
      - {eval_time: 110m, alertname: EddylineBackupLate}
      - eval_time: 130m
        alertname: EddylineBackupLate
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, eddyline_cluster: main}
            exp_annotations: {summary: "A backup of data/main is 2 hours late."}
