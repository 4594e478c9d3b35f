# A voted perceptron that publishes each improved net, and the memcached that receives them. While it trains:
#
#   kubectl port-forward service/nets 11211 &
#   layerwise predict memcached://127.0.0.1:11211/NAMESPACE/voted-shared digits.npy
apiVersion: layerwise.dev/v1alpha1
kind: TrainingJob
metadata:
  name: voted-shared
spec:
  model:
    name: voted-perceptron
    args: {nets: 32, hidden: [32]}
    memcached: nets:11211
  data: {name: mnist-sample}
  training:
    epochs: 20
    optimizer: {name: adam, learningRate: 0.005}
  output: {claimName: models}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nets
spec:
  selector:
    matchLabels: {app: nets}
  template:
    metadata:
      labels: {app: nets}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 11211
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: memcached
        image: memcached:1.6
        command: [memcached, --memory-limit=256]
        ports:
        - containerPort: 11211
        readinessProbe:
          tcpSocket: {port: 11211}
        resources:
          requests: {cpu: 50m, memory: 320Mi}
          limits: {memory: 320Mi}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: nets
spec:
  selector: {app: nets}
  ports:
  - port: 11211
---
# memcached has no authentication, so only this namespace's training pods may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: nets
spec:
  podSelector:
    matchLabels: {app: nets}
  ingress:
  - from:
    - podSelector:
        matchExpressions:
        - {key: layerwise.dev/job-name, operator: Exists}
    ports:
    - port: 11211
