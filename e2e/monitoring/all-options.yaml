# Takes the branches of the templates that the defaults do not.
image: {repository: registry.example/eddyline, tag: "1", pullPolicy: Always}
imagePullSecrets: [{name: registry}]
cluster:
  spec:
    catalog: {secretRef: {name: postgres, key: url}}
    store: {url: s3://bucket/prefix}
    tls: {secretName: main-tls}
ingress: {enabled: true, host: eddyline.example, className: nginx, tlsSecretName: public, annotations: {a: b}}
networkPolicy: {enabled: true}
operator:
  replicas: 2
  podLabels: {team: data}
  podAnnotations: {example.com/owner: data}
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{key: dedicated, operator: Exists}]
  priorityClassName: high
  serviceAccount: {name: operator, annotations: {example.com/owner: data}}
  podDisruptionBudget: {maxUnavailable: 50%}
monitoring:
  serviceMonitor: {enabled: true, labels: {release: prometheus}}
  rules: {enabled: true, disabled: [EddylineNodeDown], runbookUrl: https://example.com/monitoring.md}
  dashboards: {enabled: true, namespace: grafana, annotations: {grafana_folder: Eddyline}}
grafana:
  namespace: grafana
  dataSource: {enabled: true, rootCertFile: /etc/eddyline/ca.crt}
  logsDashboard: {enabled: true}
