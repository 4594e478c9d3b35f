{{- if .Values.aggregateRoles }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "layerwise.clusterName" . }}-edit
  labels:
    {{- include "layerwise.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [layerwise.dev]
    resources: [trainingjobs]
    verbs: [create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "layerwise.clusterName" . }}-view
  labels:
    {{- include "layerwise.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [layerwise.dev]
    resources: [trainingjobs, trainingjobs/status]
    verbs: [get, list, watch]
{{- end }}
