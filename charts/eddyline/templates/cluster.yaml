{{- if .Values.cluster.create -}}
{{- $watched := .Values.operator.watchNamespace | default .Release.Namespace -}}
{{- if ne $watched .Release.Namespace -}}
{{- fail (printf "the operator would not see a cluster in %q, because operator.watchNamespace is %q: set cluster.create to false" .Release.Namespace $watched) -}}
{{- end -}}
apiVersion: eddyline.dev/v1alpha1
kind: EddylineCluster
metadata:
  name: {{ .Values.cluster.name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "eddyline.labels" . | nindent 4 }}
spec: {{- toYaml .Values.cluster.spec | nindent 2 }}
{{- end }}
