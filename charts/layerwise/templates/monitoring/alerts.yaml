{{- $settings := .Values.monitoring.alerts }}
{{- if $settings.enabled }}
{{- /* Each release alerts on its own operator's series. `max by` lets an alert outlast a change of leader. */}}
{{- $own := printf "namespace=%q" .Release.Namespace }}
{{- $job := "job_namespace, job_name" }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "layerwise.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (dict) $settings.labels (include "layerwise.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  groups:
    - name: layerwise
      rules:
        - alert: LayerwiseJobStalled
          expr: |
            max by ({{ $job }}) (layerwise_job_step{ {{- $own -}} })
              == max by ({{ $job }}) (layerwise_job_step{ {{- $own -}} } offset 1m)
            and on ({{ $job }}) layerwise_job_state{ {{- $own }}, state="Running"}
          for: {{ int $settings.stalledMinutes }}m
          labels:
            severity: warning
            namespace: {{`"{{ $labels.job_namespace }}"`}}
          annotations:
            summary: A running TrainingJob makes no progress.
            description: >-
              {{`{{ $labels.job_name }}`}} has finished no step for {{ int $settings.stalledMinutes }} minutes.
              Run `kubectl layerwise status {{`{{ $labels.job_name }} -n {{ $labels.job_namespace }}`}}`.
        - alert: LayerwiseJobRestartLoop
          expr: |
            max by ({{ $job }}) (layerwise_job_restarts_total{ {{- $own -}} })
              - min by ({{ $job }}) (min_over_time(layerwise_job_restarts_total{ {{- $own -}} }[1h]))
              >= {{ int $settings.restartsPerHour }}
            unless on ({{ $job }}) layerwise_job_state{ {{- $own }}, state=~"Succeeded|Suspended"}
          labels:
            severity: warning
            namespace: {{`"{{ $labels.job_namespace }}"`}}
          annotations:
            summary: A TrainingJob keeps restarting.
            description: >-
              {{`{{ $labels.job_name }} restarted {{ $value }}`}} times in the last hour.
              Run `kubectl layerwise status {{`{{ $labels.job_name }} -n {{ $labels.job_namespace }}`}}`.
        - alert: LayerwiseStraggler
          expr: |
            max by ({{ $job }}, task, task_node) (layerwise_task_lag_ratio{ {{- $own -}} }) >= {{ $settings.stragglerRatio }}
            and on ({{ $job }}) layerwise_job_bottleneck_seconds{ {{- $own }}, kind="Straggler"}
            and on ({{ $job }}) layerwise_job_state{ {{- $own }}, state="Running"}
          for: 10m
          labels:
            severity: warning
            namespace: {{`"{{ $labels.job_namespace }}"`}}
          annotations:
            summary: One worker holds up a TrainingJob.
            description: >-
              {{`{{ $labels.task }} of {{ $labels.job_name }}, on node {{ $labels.task_node }}, computes`}}
              {{`{{ $value | printf "%.1f" }}`}} times as long as the other workers.
        - alert: LayerwiseOperatorDown
          expr: absent(layerwise_operator_leader{ {{- $own -}} } == 1)
          for: 5m
          labels:
            severity: critical
            namespace: {{ .Release.Namespace | quote }}
          annotations:
            summary: No Layerwise operator is at work.
            description: >-
              No replica in {{ .Release.Namespace }} leads, or Prometheus cannot scrape it.
              Running jobs go on, but none starts, recovers or is cleaned up.
{{- end }}
