{{- define "layerwise.config" -}}
{{- with .Values.trainer.podTemplate }}
pod-template.yaml: {{ toJson . | quote }}
{{- end }}
{{- with .Values.gpuTable }}
gpu-table.yaml: {{ toJson . | quote }}
{{- end }}
{{- end }}
{{- with include "layerwise.config" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "layerwise.fullname" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "layerwise.labels" $ | nindent 4 }}
data: {{- trim . | nindent 2 }}
{{- end }}
