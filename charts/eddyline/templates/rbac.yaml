{{- $global := include "eddyline.globalName" . -}}
{{- if .Values.operator.serviceAccount.create -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "eddyline.serviceAccountName" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "eddyline.labels" . | nindent 4 }}
  {{- with .Values.operator.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
---
{{ end -}}
{{ include "eddyline.operatorRole" (dict "root" . "name" (print $global ":reconcile")
  "rules" "eddyline.reconcileRules" "namespace" .Values.operator.watchNamespace) }}
---
{{ include "eddyline.operatorRole" (dict "root" . "name" (include "eddyline.operatorName" .)
  "rules" "eddyline.selfRules" "namespace" .Release.Namespace) }}
---
{{ include "eddyline.operatorRole" (dict "root" . "name" (print $global ":namespace")
  "rules" "eddyline.namespaceRules") }}
