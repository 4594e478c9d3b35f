# For `promtool test rules`. The chart's rules are rendered beside this file, for the namespace `ops`.
rule_files: [rules.json]
evaluation_interval: 1m
tests:
  - name: only a running job that stops stepping is stalled, also across a change of leader
    interval: 1m
    input_series:
      - {series: 'layerwise_job_step{namespace="ops",pod="a",job_namespace="team",job_name="stuck"}', values: 0+10x5 50x5 stale}
      - {series: 'layerwise_job_step{namespace="ops",pod="b",job_namespace="team",job_name="stuck"}', values: _x10 50x30}
      - {series: 'layerwise_job_state{namespace="ops",job_namespace="team",job_name="stuck",state="Running"}', values: 1x40}
      - {series: 'layerwise_job_step{namespace="ops",job_namespace="team",job_name="slow"}', values: 1x9 2x9 3x9 4x9}
      - {series: 'layerwise_job_state{namespace="ops",job_namespace="team",job_name="slow",state="Running"}', values: 1x40}
      - {series: 'layerwise_job_step{namespace="ops",job_namespace="team",job_name="paused"}', values: 7x40}
      - {series: 'layerwise_job_state{namespace="ops",job_namespace="team",job_name="paused",state="Suspended"}', values: 1x40}
      - {series: 'layerwise_job_step{namespace="elsewhere",job_namespace="x",job_name="theirs"}', values: 7x40}
      - {series: 'layerwise_job_state{namespace="elsewhere",job_namespace="x",job_name="theirs",state="Running"}', values: 1x40}
    alert_rule_test:
      - {alertname: LayerwiseJobStalled, eval_time: 19m}
      - alertname: LayerwiseJobStalled
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: team, job_namespace: team, job_name: stuck}
            exp_annotations:
              summary: A running TrainingJob makes no progress.
              description: stuck has finished no step for 15 minutes. Run `kubectl layerwise status stuck -n team`.

  - name: three restarts in an hour are a loop, and old restarts are not
    interval: 1m
    input_series:
      - {series: 'layerwise_job_restarts_total{namespace="ops",pod="a",job_namespace="team",job_name="loop"}', values: 0x4 1x4 stale}
      - {series: 'layerwise_job_restarts_total{namespace="ops",pod="b",job_namespace="team",job_name="loop"}', values: _x10 2x4 3x80}
      - {series: 'layerwise_job_restarts_total{namespace="ops",pod="b",job_namespace="team",job_name="old"}', values: _x10 9x80}
      - {series: 'layerwise_job_restarts_total{namespace="ops",job_namespace="team",job_name="done"}', values: 0+1x20}
      - {series: 'layerwise_job_state{namespace="ops",job_namespace="team",job_name="done",state="Succeeded"}', values: 1x20}
    alert_rule_test:
      - {alertname: LayerwiseJobRestartLoop, eval_time: 14m}
      - alertname: LayerwiseJobRestartLoop
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: team, job_namespace: team, job_name: loop}
            exp_annotations:
              summary: A TrainingJob keeps restarting.
              description: loop restarted 3 times in the last hour. Run `kubectl layerwise status loop -n team`.
      - {alertname: LayerwiseJobRestartLoop, eval_time: 80m}

  - name: a slow worker is a straggler only where it is the bottleneck
    interval: 1m
    input_series:
      - {series: 'layerwise_task_lag_ratio{namespace="ops",job_namespace="team",job_name="net",task="worker-0",task_node="a"}', values: 0.5x20}
      - {series: 'layerwise_task_lag_ratio{namespace="ops",job_namespace="team",job_name="net",task="worker-1",task_node="b"}', values: 1x4 2.04x15}
      - {series: 'layerwise_job_bottleneck_seconds{namespace="ops",job_namespace="team",job_name="net",kind="Straggler"}', values: 1x20}
      - {series: 'layerwise_job_state{namespace="ops",job_namespace="team",job_name="net",state="Running"}', values: 1x20}
      - {series: 'layerwise_task_lag_ratio{namespace="ops",job_namespace="team",job_name="starved",task="worker-0"}', values: 2x20}
      - {series: 'layerwise_job_bottleneck_seconds{namespace="ops",job_namespace="team",job_name="starved",kind="Input"}', values: 1x20}
      - {series: 'layerwise_job_state{namespace="ops",job_namespace="team",job_name="starved",state="Running"}', values: 1x20}
    alert_rule_test:
      - {alertname: LayerwiseStraggler, eval_time: 14m}
      - alertname: LayerwiseStraggler
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: team, job_namespace: team, job_name: net, task: worker-1, task_node: b}
            exp_annotations:
              summary: One worker holds up a TrainingJob.
              description: worker-1 of net, on node b, computes 2.0 times as long as the other workers.

  - name: the operator is down when no replica leads or none is scraped, but not during a failover
    interval: 1m
    input_series:
      - {series: 'layerwise_operator_leader{namespace="ops",pod="a"}', values: 1x4 stale}
      - {series: 'layerwise_operator_leader{namespace="ops",pod="b"}', values: 0x6 1x4 0x9 stale}
      - {series: 'layerwise_operator_leader{namespace="elsewhere"}', values: 1x40}
    alert_rule_test:
      - {alertname: LayerwiseOperatorDown, eval_time: 6m}
      - {alertname: LayerwiseOperatorDown, eval_time: 11m}
      - alertname: LayerwiseOperatorDown
        eval_time: 18m
        exp_alerts: &down
          - exp_labels: {severity: critical, namespace: ops}
            exp_annotations:
              summary: No Layerwise operator is at work.
              description: >-
                No replica in ops leads, or Prometheus cannot scrape it.
                Running jobs go on, but none starts, recovers or is cleaned up.
      - {alertname: LayerwiseOperatorDown, eval_time: 35m, exp_alerts: *down}
