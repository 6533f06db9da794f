# docs/monitoring.md has a runbook entry for each alert, and e2e/monitoring/alerts.test.yaml tests each.
groups:
  - name: eddyline-nodes
    rules:
      - alert: EddylineNodeDown
        expr: max by (namespace, eddyline_cluster, pod) (up{eddyline_cluster!=""}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Prometheus cannot scrape {{ $labels.namespace }}/{{ $labels.pod }}.

      # Probes and scrapes are requests too, and would drown out the failures of a quiet cluster.
      - alert: EddylineRequestsFailing
        expr: |
          sum by (namespace, eddyline_cluster) (
            rate(eddyline_requests_total{operation=~"append.*|flush|finalize|commit|query", code=~"unavailable|internal"}[5m])
          ) / sum by (namespace, eddyline_cluster) (
            rate(eddyline_requests_total{operation=~"append.*|flush|finalize|commit|query"}[5m])
          ) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the writes and queries to
            {{ $labels.namespace }}/{{ $labels.eddyline_cluster }} fail.

      # A code's series is born at 1, which `increase` misses. The second half sees the birth.
      - alert: EddylineDataUnreadable
        expr: |
          sum by (namespace, eddyline_cluster, code) (
            increase(eddyline_requests_total{code=~"data_damaged|key_unavailable"}[15m]) > 0
            or (
              eddyline_requests_total{code=~"data_damaged|key_unavailable"}
                unless last_over_time(eddyline_requests_total{code=~"data_damaged|key_unavailable"}[1h] offset 15m)
            )
          )
        labels: {severity: critical}
        annotations:
          summary: Requests to {{ $labels.namespace }}/{{ $labels.eddyline_cluster }} fail with {{ $labels.code }}.

      - alert: EddylineOverloaded
        expr: |
          sum by (namespace, eddyline_cluster) (rate(eddyline_requests_total{operation=~"append.*", code="overloaded"}[5m]))
            / sum by (namespace, eddyline_cluster) (rate(eddyline_requests_total{operation=~"append.*"}[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.namespace }}/{{ $labels.eddyline_cluster }} turns away {{ $value | humanizePercentage }} of its
            appends.

      - alert: EddylineLogWritesSlow
        expr: |
          histogram_quantile(0.99,
            sum by (namespace, eddyline_cluster, le) (rate(eddyline_log_write_seconds_bucket[5m]))) > 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            The slowest 1% of log writes in {{ $labels.namespace }}/{{ $labels.eddyline_cluster }} take over 2 s.

      - alert: EddylineBacklogOld
        expr: max by (namespace, eddyline_cluster) (eddyline_backlog_age_seconds) > 1800
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Rows in {{ $labels.namespace }}/{{ $labels.eddyline_cluster }} have awaited conversion for
            {{ $value | humanizeDuration }}.

      - alert: EddylineCompactionFailing
        expr: sum by (namespace, eddyline_cluster, kind) (rate(eddyline_compaction_jobs_total{outcome="failed"}[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: In {{ $labels.namespace }}/{{ $labels.eddyline_cluster }}, {{ $labels.kind }} jobs keep failing.

      - alert: EddylineConfigInvalid
        expr: max by (namespace, eddyline_cluster) (eddyline_invalid_config_files) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Nodes of {{ $labels.namespace }}/{{ $labels.eddyline_cluster }} refuse their new settings, tokens or
            certificate.

  # These series carry the operator's namespace. label_replace puts the cluster's there, for routing.
  - name: eddyline-operator
    rules:
      - alert: EddylineClusterDown
        expr: |
          max by (namespace, eddyline_cluster) (
            label_replace(
              eddyline_operator_replicas{role="stream-server", state="ready"}
                and on (namespace, pod) eddyline_operator_leader == 1,
              "namespace", "$1", "cluster_namespace", "(.+)")
          ) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No stream server of {{ $labels.namespace }}/{{ $labels.eddyline_cluster }} is ready.

      - alert: EddylineReplicasMissing
        expr: |
          max by (namespace, eddyline_cluster, role) (
            label_replace(
              eddyline_operator_replicas{state="desired"} - ignoring (state) eddyline_operator_replicas{state="ready"}
                and on (namespace, pod) eddyline_operator_leader == 1,
              "namespace", "$1", "cluster_namespace", "(.+)")
          ) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.namespace }}/{{ $labels.eddyline_cluster }} lacks {{ $value }} of its {{ $labels.role }} pods.

      - alert: EddylineCatalogUnavailable
        expr: |
          max by (namespace, eddyline_cluster) (
            label_replace(
              eddyline_operator_condition{condition="CatalogAvailable"}
                and on (namespace, pod) eddyline_operator_leader == 1,
              "namespace", "$1", "cluster_namespace", "(.+)")
          ) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Servers of {{ $labels.namespace }}/{{ $labels.eddyline_cluster }} cannot use PostgreSQL.

      - alert: EddylineStoreUnavailable
        expr: |
          max by (namespace, eddyline_cluster) (
            label_replace(
              eddyline_operator_condition{condition="StoreAvailable"}
                and on (namespace, pod) eddyline_operator_leader == 1,
              "namespace", "$1", "cluster_namespace", "(.+)")
          ) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Servers of {{ $labels.namespace }}/{{ $labels.eddyline_cluster }} cannot use the store.

      - alert: EddylineSpecNotInForce
        expr: |
          max by (namespace, kind, reason) (
            label_replace(
              eddyline_operator_unready_resources{reason!~"Paused|Expired|(Catalog|Store)Unavailable|Restoring"}
                and on (namespace, pod) eddyline_operator_leader == 1,
              "namespace", "$1", "cluster_namespace", "(.+)")
          ) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: In {{ $labels.namespace }}, {{ $value }} of kind {{ $labels.kind }} report {{ $labels.reason }}.

      - alert: EddylineSettingsRolledBack
        expr: |
          max by (namespace, eddyline_cluster) (
            label_replace(
              eddyline_operator_canary_phase{phase="RolledBack"}
                and on (namespace, pod) eddyline_operator_leader == 1,
              "namespace", "$1", "cluster_namespace", "(.+)")
          ) == 1
        labels: {severity: warning}
        annotations:
          summary: The new settings of {{ $labels.namespace }}/{{ $labels.eddyline_cluster }} were rolled back.

      - alert: EddylineBackupLate
        expr: |
          max by (namespace, eddyline_cluster) (
            label_replace(
              eddyline_operator_backup_timestamp_seconds{event="scheduled"}
                > ignoring (event) eddyline_operator_backup_timestamp_seconds{event="completed"}
                and on (namespace, pod) eddyline_operator_leader == 1,
              "namespace", "$1", "cluster_namespace", "(.+)")
          ) > 0
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: A backup of {{ $labels.namespace }}/{{ $labels.eddyline_cluster }} is 2 hours late.

      - alert: EddylineOperatorDown
        expr: absent(eddyline_operator_leader == 1)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No Eddyline operator leads.

      - alert: EddylineReconcileFailing
        expr: sum by (namespace, kind) (rate(eddyline_operator_reconciles_total{outcome="error"}[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: The operator in {{ $labels.namespace }} keeps failing to reconcile {{ $labels.kind }} resources.
