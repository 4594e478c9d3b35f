# Where images/build.sh put the two images.
registry: localhost
# Defaults to the chart's appVersion.
tag: ""
imagePullPolicy: IfNotPresent
# Names of Secrets. They must exist in the release's namespace and in each namespace that runs jobs.
imagePullSecrets: []

# Serve only the release's namespace, with a Role in place of the ClusterRole. Nodes are still read.
singleNamespace: false
# Set to false when another release, or an administrator, owns the CRD.
installCRD: true
# Let the built-in admin, edit and view roles cover TrainingJobs.
aggregateRoles: true

operator:
  # A whole image reference, in place of REGISTRY/layerwise-operator:TAG.
  image: ""
  # One replica leads. The others take over when it stops renewing the Lease.
  replicas: 2
  logLevel: info
  # Intervals to change, such as {nodeLostSeconds: 30}.
  timing: {}
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 1Gi}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  # Defaults to spreading the replicas over nodes where that is possible.
  affinity: {}

trainer:
  # A whole image reference, in place of REGISTRY/layerwise-trainer:TAG.
  image: ""
  # A pod template that lies under the templates of every job with a `model`.
  podTemplate: {}
  # Give each job a NetworkPolicy that admits only its own pods.
  networkPolicy: true

# GPUs to add to the planner's table, or to correct in it. For example:
#   - {model: RTX 6000 Ada, tflops: 91, halfTflops: 364, memoryMiB: 49140, gbPerSecond: 960}
gpuTable: []

monitoring:
  # The prometheus.io/* annotations on the operator's pods. Left out when the ServiceMonitor is on.
  scrapeAnnotations: true
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
  alerts:
    enabled: false
    labels: {}
    stalledMinutes: 15
    restartsPerHour: 3
    stragglerRatio: 1.5
  dashboards:
    enabled: true
    # Defaults to the release's namespace.
    namespace: ""
    labels: {grafana_dashboard: "1"}
    annotations: {}
