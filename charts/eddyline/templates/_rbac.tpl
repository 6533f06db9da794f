{{/*
A role, and its binding to the operator's ServiceAccount. Takes a dict of root, name, rules and namespace; without a
namespace, the role is cluster-wide.
*/}}
{{- define "eddyline.operatorRole" -}}
{{- $kind := empty .namespace | ternary "ClusterRole" "Role" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
{{ include "eddyline.roleMetadata" . }}
rules: {{- include .rules .root | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
{{ include "eddyline.roleMetadata" . }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ .name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "eddyline.serviceAccountName" .root | quote }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end }}

{{- define "eddyline.roleMetadata" -}}
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "eddyline.labels" .root | nindent 4 }}
{{- end }}

{{/* In the namespaces that the operator watches. */}}
{{- define "eddyline.reconcileRules" -}}
- apiGroups: [eddyline.dev]
  resources: [eddylineclusters]
  verbs: [get, list, watch]
- apiGroups: [eddyline.dev]
  resources: [tables, streams]
  verbs: [get, list, watch, patch]
- apiGroups: [eddyline.dev]
  resources: [eddylineclusters/status, tables/status, streams/status]
  verbs: [patch]
# For owner references that block their owner's deletion.
- apiGroups: [eddyline.dev]
  resources: [eddylineclusters/finalizers]
  verbs: [update]
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, list, watch, create, patch]
- apiGroups: [""]
  resources: [configmaps, persistentvolumeclaims, secrets, serviceaccounts, services]
  verbs: [get, create, patch]
- apiGroups: [batch]
  resources: [cronjobs, jobs]
  verbs: [get, create, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, create, patch]
- apiGroups: [""]
  resources: [pods]
  verbs: [list, patch]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create, patch]
{{- end }}

{{/* In the operator's own namespace. */}}
{{- define "eddyline.selfRules" -}}
# RBAC cannot limit `create` to a name.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [eddyline-operator]
  verbs: [get, update, patch]
# The uninstall hook stops the operator, and waits for its pods to go.
- apiGroups: [apps]
  resources: [deployments]
  resourceNames: [{{ include "eddyline.operatorName" . }}]
  verbs: [get, patch]
- apiGroups: [""]
  resources: [pods]
  verbs: [list]
{{- end }}

{{/* The operator watches for the deletion of the namespaces that hold its roles, which only a ClusterRole can allow. */}}
{{- define "eddyline.namespaceRules" -}}
- apiGroups: [""]
  resources: [namespaces]
  resourceNames: {{ list .Release.Namespace .Values.operator.watchNamespace | compact | uniq | toJson }}
  verbs: [get, list, watch]
{{- end }}
