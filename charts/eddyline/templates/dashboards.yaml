{{- $options := .Values.monitoring.dashboards -}}
{{- if $options.enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "eddyline.name" . }}-dashboards
  namespace: {{ $options.namespace | default .Release.Namespace | quote }}
  labels: {{- include "eddyline.labelsWith" (list . $options.labels) | nindent 4 }}
  {{- with $options.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data: {{- (.Files.Glob "dashboards/*.json").AsConfig | nindent 2 }}
{{- end }}
