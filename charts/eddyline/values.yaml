# The image that holds eddyline and eddyline-operator. Clusters run it too, unless their spec names another.
image:
  repository: eddyline
  # Empty for the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# Such as [{name: registry}]. Clusters use them too, from their own namespace, unless their spec has a list.
imagePullSecrets: []

# An EddylineCluster in the release's namespace.
cluster:
  create: true
  name: main
  # Passed through; see `kubectl explain eddylinecluster.spec`. Empty gives one pod on a volume.
  spec: {}

# An Ingress to the routes under /v1 of the chart's cluster.
ingress:
  enabled: false
  host: ""
  className: ""
  # The Secret with the host's certificate. Without it, tokens travel in clear.
  tlsSecretName: ""
  annotations: {}

# A NetworkPolicy that admits to the chart's cluster only its own pods, the operator and `clients`.
networkPolicy:
  enabled: false
  # As in a NetworkPolicy's `from`. Add Prometheus and any ingress controller. The default is the release's namespace.
  clients: [{podSelector: {}}]

crds:
  # Run a Job that brings the CRDs up to date before each install and upgrade.
  upgrade: true

# The hook Jobs and the test pod share the operator's pod labels, annotations, user and scheduling.
operator:
  # One leads, and the others stand by.
  replicas: 1
  # Empty for all namespaces.
  watchNamespace: ""
  # How often the operator measures load and backlog.
  pollInterval: 5s
  logFormat: json
  logLevel: info
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 256Mi}
  podLabels: {}
  podAnnotations: {}
  # Set runAsUser and runAsGroup to null where the platform assigns them.
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    seccompProfile: {type: RuntimeDefault}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  serviceAccount:
    create: true
    # Empty for the Deployment's name. Required when create is false.
    name: ""
    annotations: {}
  # Made only for two or more replicas.
  podDisruptionBudget:
    enabled: true
    maxUnavailable: 1

monitoring:
  # ServiceMonitors for the operator and for every node. Needs the Prometheus Operator.
  serviceMonitor:
    enabled: false
    interval: 15s
    # What your Prometheus selects ServiceMonitors by.
    labels: {}
  # A PrometheusRule with files/alerts.yaml. Needs the Prometheus Operator.
  rules:
    enabled: false
    # What your Prometheus selects rules by.
    labels: {}
    # The names of alerts to leave out.
    disabled: []
    # Where your copy of docs/monitoring.md is. Each alert then links to its entry.
    runbookUrl: ""
  # A ConfigMap with dashboards/*.json, for Grafana's sidecar.
  dashboards:
    enabled: false
    # Empty for the release's namespace.
    namespace: ""
    labels: {grafana_dashboard: "1"}
    annotations: {}

# ConfigMaps for Grafana's sidecar, to query the rows of the chart's cluster.
grafana:
  # Empty for the release's namespace.
  namespace: ""
  dataSource:
    enabled: false
    labels: {grafana_datasource: "1"}
    # The variable in Grafana's environment that holds a token with the right to read.
    tokenVariable: EDDYLINE_TOKEN
    # If the cluster has TLS, the path of its authority's certificate in Grafana's pod. Empty for the system's.
    rootCertFile: ""
  # examples/eddyline-logs.json, for a table with the columns at, level and message.
  logsDashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
