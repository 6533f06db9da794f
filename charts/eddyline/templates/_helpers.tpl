{{/* The prefix of the release's objects. It leaves room for their suffixes within 63 characters. */}}
{{- define "eddyline.name" -}}
{{- $name := contains "eddyline" .Release.Name | ternary .Release.Name (printf "%s-eddyline" .Release.Name) -}}
{{- $name | replace "." "-" | trunc 50 | trimSuffix "-" -}}
{{- end }}

{{- define "eddyline.operatorName" -}}
{{ include "eddyline.name" . }}-operator
{{- end }}

{{/* The prefix of cluster-scoped objects, which releases of one name in two namespaces must not share. */}}
{{- define "eddyline.globalName" -}}
{{ include "eddyline.name" . }}:{{ .Release.Namespace }}
{{- end }}

{{- define "eddyline.serviceAccountName" -}}
{{- $account := .Values.operator.serviceAccount -}}
{{- if $account.create -}}
{{ $account.name | default (include "eddyline.operatorName" .) }}
{{- else -}}
{{ required "operator.serviceAccount.name is required when operator.serviceAccount.create is false" $account.name }}
{{- end -}}
{{- end }}

{{- define "eddyline.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "eddyline.releaseLabels" -}}
app.kubernetes.io/name: eddyline
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "eddyline.labels" -}}
{{ include "eddyline.releaseLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "eddyline.operatorSelector" -}}
{{ include "eddyline.releaseLabels" . }}
app.kubernetes.io/component: operator
{{- end }}

{{/* Takes (list . COMPONENT). The chart's labels win over the user's, so selectors keep matching. */}}
{{- define "eddyline.podLabels" -}}
{{- $root := first . -}}
{{- $own := include "eddyline.releaseLabels" $root | fromYaml -}}
{{- merge $own (dict "app.kubernetes.io/component" (last .)) $root.Values.operator.podLabels | toYaml -}}
{{- end }}

{{/* Takes (list . EXTRA). */}}
{{- define "eddyline.labelsWith" -}}
{{- merge (dict) (last .) (include "eddyline.labels" (first .) | fromYaml) | toYaml -}}
{{- end }}

{{/* The part of a pod's spec that all the chart's pods share. */}}
{{- define "eddyline.podSpec" -}}
enableServiceLinks: false
securityContext: {{- toYaml .Values.operator.podSecurityContext | nindent 2 }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $field := list "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" }}
{{- with get $.Values.operator $field }}
{{ dict $field . | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* The part of a container that all the chart's containers share. */}}
{{- define "eddyline.container" -}}
image: {{ include "eddyline.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
resources: {{- toYaml .Values.operator.resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{- define "eddyline.podIdentity" -}}
- name: POD_NAME
  valueFrom:
    fieldRef: {fieldPath: metadata.name}
- name: POD_NAMESPACE
  valueFrom:
    fieldRef: {fieldPath: metadata.namespace}
{{- end }}

{{/* The TLS Secret of the chart's cluster, or nothing. */}}
{{- define "eddyline.tlsSecret" -}}
{{- if .Values.cluster.create }}{{ dig "tls" "secretName" "" .Values.cluster.spec }}{{ end -}}
{{- end }}

{{- define "eddyline.clusterHost" -}}
{{ .Values.cluster.name }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "eddyline.clusterScheme" -}}
{{ if include "eddyline.tlsSecret" . }}https{{ else }}http{{ end }}
{{- end }}

{{/*
Not empty if Helm itself installs the release. Under `helm template`, where `lookup` finds nothing, a hook would be
applied as a plain object.
*/}}
{{- define "eddyline.runsHooks" -}}
{{ if lookup "v1" "Secret" .Release.Namespace "" }}true{{ end }}
{{- end }}
