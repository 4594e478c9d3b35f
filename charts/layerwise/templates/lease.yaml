# Made here, so that the operator needs no right to create Leases. It has no spec for an upgrade to overwrite.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: {{ include "layerwise.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "layerwise.labels" . | nindent 4 }}
