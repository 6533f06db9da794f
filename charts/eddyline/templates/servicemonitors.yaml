{{- /* The target labels that the dashboards and alerts rely on. */ -}}
{{- define "eddyline.nodeRelabelings" -}}
- {sourceLabels: [__meta_kubernetes_namespace], targetLabel: namespace, action: replace}
- {sourceLabels: [__meta_kubernetes_pod_name], targetLabel: pod, action: replace}
- {sourceLabels: [__meta_kubernetes_pod_label_eddyline_dev_cluster], targetLabel: eddyline_cluster, action: replace}
- {sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], targetLabel: role, action: replace}
{{- end }}

{{- /* Takes (list . ACTION), and keeps or drops the pods of the chart's cluster. */ -}}
{{- define "eddyline.ownClusterRelabeling" -}}
- sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_label_eddyline_dev_cluster]
  regex: {{ (first .).Release.Namespace }};{{ (first .).Values.cluster.name }}
  action: {{ last . }}
{{- end }}

{{- $monitor := .Values.monitoring.serviceMonitor -}}
{{- if $monitor.enabled -}}
{{- $tlsSecret := include "eddyline.tlsSecret" . -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "eddyline.name" . }}-nodes
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "eddyline.labelsWith" (list . $monitor.labels) | nindent 4 }}
spec:
  namespaceSelector:
    {{- with .Values.operator.watchNamespace }}
    matchNames: [{{ quote . }}]
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchLabels:
      app.kubernetes.io/name: eddyline
      app.kubernetes.io/component: nodes
  endpoints:
    - port: http
      interval: {{ $monitor.interval }}
      relabelings:
        {{- include "eddyline.nodeRelabelings" . | nindent 8 }}
    {{- if $tlsSecret }}
        {{- include "eddyline.ownClusterRelabeling" (list . "drop") | nindent 8 }}
    - port: http
      interval: {{ $monitor.interval }}
      scheme: https
      tlsConfig:
        serverName: {{ include "eddyline.clusterHost" . }}
        ca:
          secret: {name: {{ quote $tlsSecret }}, key: ca.crt}
      relabelings:
        {{- include "eddyline.nodeRelabelings" . | nindent 8 }}
        {{- include "eddyline.ownClusterRelabeling" (list . "keep") | nindent 8 }}
    {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "eddyline.operatorName" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "eddyline.labelsWith" (list . $monitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "eddyline.operatorSelector" . | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ $monitor.interval }}
{{- end }}
