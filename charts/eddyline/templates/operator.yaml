{{- $operator := .Values.operator -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "eddyline.operatorName" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "eddyline.labels" . | nindent 4 }}
    app.kubernetes.io/component: operator
spec:
  replicas: {{ $operator.replicas }}
  selector:
    matchLabels: {{- include "eddyline.operatorSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "eddyline.podLabels" (list . "operator") | nindent 8 }}
      {{- with $operator.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "eddyline.serviceAccountName" . | quote }}
      {{- include "eddyline.podSpec" . | nindent 6 }}
      containers:
        - name: operator
          {{- include "eddyline.container" . | nindent 10 }}
          command: [eddyline-operator, run]
          args:
            - --image={{ include "eddyline.image" . }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            {{- range .Values.imagePullSecrets }}
            - --image-pull-secret={{ .name }}
            {{- end }}
            - --poll-interval={{ $operator.pollInterval }}
            - --log-format={{ $operator.logFormat }}
            - --log-level={{ $operator.logLevel }}
            {{- with $operator.watchNamespace }}
            - --watch-namespace={{ . }}
            {{- end }}
          env: {{- include "eddyline.podIdentity" . | nindent 12 }}
          ports:
            - {name: http, containerPort: 8741}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "eddyline.operatorName" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "eddyline.labels" . | nindent 4 }}
    app.kubernetes.io/component: operator
spec:
  selector: {{- include "eddyline.operatorSelector" . | nindent 4 }}
  ports:
    - {name: http, port: 8741, targetPort: http}
{{- if and $operator.podDisruptionBudget.enabled (gt (int $operator.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "eddyline.operatorName" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "eddyline.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ $operator.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "eddyline.operatorSelector" . | nindent 6 }}
{{- end }}
