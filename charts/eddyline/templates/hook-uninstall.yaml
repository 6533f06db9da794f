{{- /* Tables and Streams outlive the release, and their finalizers would wait for an operator that is gone. */ -}}
{{- if include "eddyline.runsHooks" . -}}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "eddyline.name" . }}-uninstall
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "eddyline.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  template:
    metadata:
      labels: {{- include "eddyline.podLabels" (list . "uninstall") | nindent 8 }}
      {{- with .Values.operator.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ include "eddyline.serviceAccountName" . | quote }}
      {{- include "eddyline.podSpec" . | nindent 6 }}
      containers:
        - name: uninstall
          {{- include "eddyline.container" . | nindent 10 }}
          command: [eddyline-operator, uninstall]
          args:
            - --deployment={{ include "eddyline.operatorName" . }}
            {{- with .Values.operator.watchNamespace }}
            - --watch-namespace={{ . }}
            {{- end }}
          env: {{- include "eddyline.podIdentity" . | nindent 12 }}
{{- end }}
