{{- define "layerwise.fullname" -}}
{{- ternary .Release.Name (printf "%s-layerwise" .Release.Name) (contains "layerwise" .Release.Name) | trunc 50 | trimSuffix "-" }}
{{- end }}

{{/* Cluster-wide objects carry the namespace, so that releases of one name in two namespaces do not collide. */}}
{{- define "layerwise.clusterName" -}}
{{ .Release.Namespace }}:{{ include "layerwise.fullname" . }}
{{- end }}

{{- define "layerwise.selectorLabels" -}}
app.kubernetes.io/name: layerwise
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "layerwise.labels" -}}
{{ include "layerwise.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* Takes (list . "operator") or (list . "trainer"). */}}
{{- define "layerwise.image" -}}
{{- $ := first . }}
{{- $built := printf "%s/layerwise-%s:%s" (trimSuffix "/" $.Values.registry) (last .) ($.Values.tag | default $.Chart.AppVersion) }}
{{- (get $.Values (last .)).image | default $built | quote }}
{{- end }}
