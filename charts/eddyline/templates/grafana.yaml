{{- $options := .Values.grafana | default dict -}}
{{- $namespace := $options.namespace | default .Release.Namespace -}}
{{- if dig "dataSource" "enabled" false $options }}
{{- if not .Values.cluster.create }}{{ fail "grafana.dataSource is for the chart's cluster, so it needs cluster.create" }}{{ end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "eddyline.name" . }}-datasource
  namespace: {{ $namespace | quote }}
  labels: {{- include "eddyline.labelsWith" (list . $options.dataSource.labels) | nindent 4 }}
data:
  eddyline-{{ .Release.Namespace }}-{{ .Values.cluster.name }}.yaml: |
    apiVersion: 1
    datasources:
      - name: Eddyline {{ .Release.Namespace }}/{{ .Values.cluster.name }}
        type: grafana-postgresql-datasource
        access: proxy
        url: {{ include "eddyline.clusterHost" . }}:5432
        user: grafana
        secureJsonData:
          password: {{ printf "${%s}" $options.dataSource.tokenVariable }}
        jsonData:
          database: eddyline
          postgresVersion: 1700
          timescaledb: false
          {{- if include "eddyline.tlsSecret" . }}
          sslmode: verify-full
          tlsConfigurationMethod: file-path
          sslRootCertFile: {{ $options.dataSource.rootCertFile | default "" | quote }}
          {{- else }}
          sslmode: disable
          {{- end }}
{{- end }}
{{- if dig "logsDashboard" "enabled" false $options }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "eddyline.name" . }}-logs
  namespace: {{ $namespace | quote }}
  labels: {{- include "eddyline.labelsWith" (list . $options.logsDashboard.labels) | nindent 4 }}
data: {{- (.Files.Glob "examples/*.json").AsConfig | nindent 2 }}
{{- end }}
