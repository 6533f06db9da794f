{{- /* Helm installs crds/ once and never upgrades it. CRDs among the templates would be deleted with the release. */ -}}
{{- define "eddyline.crdHook" -}}
labels: {{- include "eddyline.labels" . | nindent 2 }}
annotations:
  helm.sh/hook: pre-install,pre-upgrade
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- if .Values.crds.upgrade -}}
{{- $name := print (include "eddyline.name" .) "-crds" -}}
{{- $role := print (include "eddyline.globalName" .) ":crds" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  {{- include "eddyline.crdHook" . | nindent 2 }}
    helm.sh/hook-weight: "-3"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  {{- include "eddyline.crdHook" . | nindent 2 }}
    helm.sh/hook-weight: "-2"
rules:
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [create]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [eddylineclusters.eddyline.dev, streams.eddyline.dev, tables.eddyline.dev]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
  {{- include "eddyline.crdHook" . | nindent 2 }}
    helm.sh/hook-weight: "-1"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $role }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: batch/v1
kind: Job
metadata:
  # Where hooks are applied as plain objects, a changed Job needs a new name.
  name: {{ $name }}-{{ list .Values .Chart | toJson | sha256sum | trunc 7 }}
  namespace: {{ .Release.Namespace | quote }}
  {{- include "eddyline.crdHook" . | nindent 2 }}
spec:
  backoffLimit: 3
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels: {{- include "eddyline.podLabels" (list . "crds") | nindent 8 }}
      {{- with .Values.operator.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      {{- include "eddyline.podSpec" . | nindent 6 }}
      containers:
        - name: install-crds
          {{- include "eddyline.container" . | nindent 10 }}
          command: [eddyline-operator, install-crds]
{{- end }}
