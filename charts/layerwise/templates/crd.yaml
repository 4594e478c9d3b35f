{{- /* A template, because Helm never upgrades what is in crds/. It is kept on uninstall, and users' jobs with it. */}}
{{- if .Values.installCRD }}
{{- $crd := .Files.Get "files/crd.yaml" | fromYaml }}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{ toYaml $crd }}
{{- end }}
