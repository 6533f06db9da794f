{{- $options := .Values.ingress | default dict -}}
{{- if $options.enabled -}}
{{- if not .Values.cluster.create }}{{ fail "ingress is for the chart's cluster, so it needs cluster.create" }}{{ end -}}
{{- $host := required "ingress.host is required when ingress.enabled is true" $options.host -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "eddyline.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "eddyline.labels" . | nindent 4 }}
  {{- with $options.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $options.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $options.tlsSecretName }}
  tls:
    - {hosts: [{{ quote $host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        # Neither /metrics, which needs no token, nor the routes between nodes.
        paths:
          - path: /v1
            pathType: Prefix
            backend:
              service: {name: {{ quote .Values.cluster.name }}, port: {name: http}}
{{- end }}
