{{- $options := .Values.monitoring.rules -}}
{{- if $options.enabled -}}
{{- $groups := (.Files.Get "files/alerts.yaml" | fromYaml).groups -}}
{{- $unknown := $options.disabled -}}
{{- range $group := $groups -}}
  {{- $kept := list -}}
  {{- range $rule := $group.rules -}}
    {{- $unknown = without $unknown $rule.alert -}}
    {{- with $options.runbookUrl -}}
      {{- $_ := set $rule.annotations "runbook_url" (printf "%s#%s" . (lower $rule.alert)) -}}
    {{- end -}}
    {{- if not (has $rule.alert $options.disabled) -}}
      {{- $kept = append $kept $rule -}}
    {{- end -}}
  {{- end -}}
  {{- $_ := set $group "rules" $kept -}}
{{- end -}}
{{- with $unknown -}}
{{- fail (printf "monitoring.rules.disabled names alerts that do not exist: %s" (join ", " .)) -}}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "eddyline.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "eddyline.labelsWith" (list . $options.labels) | nindent 4 }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
