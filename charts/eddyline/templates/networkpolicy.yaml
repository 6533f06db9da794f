{{- $options := .Values.networkPolicy | default dict -}}
{{- if $options.enabled -}}
{{- if not .Values.cluster.create }}{{ fail "networkPolicy is for the chart's cluster, so it needs cluster.create" }}{{ end -}}
{{- $cluster := quote .Values.cluster.name -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "eddyline.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "eddyline.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {eddyline.dev/cluster: {{ $cluster }}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8740}, {port: 5432}]
      from:
        - podSelector:
            matchLabels: {eddyline.dev/cluster: {{ $cluster }}}
        - podSelector:
            matchLabels: {eddyline.dev/job-of: {{ $cluster }}}
        # The operator and the test.
        - podSelector:
            matchLabels: {{- include "eddyline.releaseLabels" . | nindent 14 }}
        {{- with $options.clients }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
