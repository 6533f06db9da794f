{{- if and .Values.cluster.create (include "eddyline.runsHooks" .) -}}
{{- $tlsSecret := include "eddyline.tlsSecret" . -}}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "eddyline.name" . }}-test
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "eddyline.podLabels" (list . "test") | nindent 4 }}
  annotations:
    {{- with .Values.operator.podAnnotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
    helm.sh/hook: test
    # The pod stays, because `helm test --logs` reads it after it ends.
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "eddyline.podSpec" . | nindent 2 }}
  containers:
    - name: query
      {{- include "eddyline.container" . | nindent 6 }}
      command: [eddyline, sql, SELECT 1]
      env:
        - name: EDDYLINE_URL
          value: {{ include "eddyline.clusterScheme" . }}://{{ include "eddyline.clusterHost" . }}:8740
        - name: EDDYLINE_TOKEN
          valueFrom:
            secretKeyRef: {name: {{ .Values.cluster.name }}-admin, key: token}
  {{- if $tlsSecret }}
        - name: EDDYLINE_TLS_CA
          value: /etc/eddyline/tls/ca.crt
      volumeMounts:
        - {name: tls, mountPath: /etc/eddyline/tls, readOnly: true}
  volumes:
    - name: tls
      secret:
        secretName: {{ quote $tlsSecret }}
        items:
          - {key: ca.crt, path: ca.crt}
  {{- end }}
{{- end }}
