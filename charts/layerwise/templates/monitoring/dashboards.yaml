{{- $settings := .Values.monitoring.dashboards }}
{{- if $settings.enabled }}
{{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "layerwise.fullname" $ }}-dashboard-{{ base $path | trimSuffix ".json" }}
  namespace: {{ $settings.namespace | default $.Release.Namespace | quote }}
  labels:
    {{- merge (dict) $settings.labels (include "layerwise.labels" $ | fromYaml) | toYaml | nindent 4 }}
  {{- with $settings.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  {{- /* The sidecar writes every ConfigMap's keys into one folder, so the key must not be a common name. */}}
  layerwise-{{ base $path }}: |
    {{- $.Files.Get $path | trim | nindent 4 }}
{{- end }}
{{- end }}
