# A Kubeflow TFJob on ParameterServerStrategy, with an evaluator. The program knows nothing of Layerwise.
# It needs a ReadWriteMany claim named `models`.
#
#   layerwise convert manifests/examples/tfjob-parameter-server.yaml | kubectl apply -f -
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: parameter-server
spec:
  tfReplicaSpecs:
    Chief:
      replicas: 1
      restartPolicy: OnFailure
      template: &pod
        spec:
          terminationGracePeriodSeconds: 1  # Python ignores SIGTERM as a container's first process
          securityContext: {fsGroup: 65532}  # lets an image that is not root write to the claim
          containers:
          - name: tensorflow
            image: tensorflow/tensorflow:2.22.1
            command: [python, /program/train.py]
            args: [--folder, /checkpoints/parameter-server, --epochs, "40"]
            env:
            - {name: GRPC_FAIL_FAST, value: use_caller}  # lets the chief notice a lost worker and go on
            resources:
              requests: {cpu: 100m, memory: 512Mi}
              limits: {cpu: 1, memory: 1Gi}
            volumeMounts:
            - {name: program, mountPath: /program}
            - {name: checkpoints, mountPath: /checkpoints}
          volumes:
          - {name: program, configMap: {name: parameter-server-program}}
          - {name: checkpoints, persistentVolumeClaim: {claimName: models}}
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template: *pod
    PS:
      replicas: 1
      restartPolicy: OnFailure
      template: *pod
    Evaluator:
      replicas: 1
      restartPolicy: OnFailure
      template: *pod
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: parameter-server-program
data:
  train.py: |
    import argparse
    import json
    import os
    import time
    from pathlib import Path

    import keras
    import numpy as np
    import tensorflow as tf

    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--steps-per-epoch", type=int, default=100)
    parser.add_argument("--folder", type=Path, required=True)
    args = parser.parse_args()
    BATCH = 64

    config = json.loads(os.environ["TF_CONFIG"])
    role, index = config["task"]["type"], config["task"]["index"]
    config["cluster"].pop("evaluator", None)  # it only reads checkpoints
    cluster = tf.train.ClusterSpec(config["cluster"])


    def examples(seed):
        """Noisy points around ten centres."""
        centres = np.random.default_rng(0).normal(size=(10, 32))
        random = np.random.default_rng(seed)
        labels = random.integers(10, size=2048)
        return (centres[labels] + random.normal(size=(2048, 32))).astype("float32"), labels


    def build_model():
        hidden = [keras.layers.Dense(256, activation="relu", name=f"hidden{n}") for n in (1, 2, 3)]
        return keras.Sequential([keras.Input((32,)), *hidden, keras.layers.Dense(10, name="logits")])


    def evaluate():
        model = build_model()
        x, y = examples(seed=2)
        for path in tf.train.checkpoints_iterator(args.folder):
            tf.train.Checkpoint(model=model).restore(path).expect_partial()
            accuracy = np.mean(np.argmax(model(x), axis=1) == y)
            print(f"{Path(path).name}: accuracy {accuracy:.3f}", flush=True)
            Path(f"{path}.accuracy").write_text(f"{accuracy:.3f}")


    def train():
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, rpc_layer="grpc")
        strategy = tf.distribute.ParameterServerStrategy(resolver)
        coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        with strategy.scope():
            model = build_model()
            optimizer = keras.optimizers.SGD(0.05)
            optimizer.build(model.trainable_variables)
        checkpoints = tf.train.CheckpointManager(tf.train.Checkpoint(model=model), args.folder, None)
        checkpoints.restore_or_initialize()

        def replica_step(x, y):
            with tf.GradientTape() as tape:
                losses = keras.losses.sparse_categorical_crossentropy(y, model(x, training=True), from_logits=True)
                loss = tf.reduce_mean(losses)
            optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
            return loss

        @tf.function
        def step(batches):
            return strategy.run(replica_step, next(batches))

        def dataset():
            return tf.data.Dataset.from_tensor_slices(examples(seed=1)).shuffle(2048).repeat().batch(BATCH)

        batches = iter(coordinator.create_per_worker_dataset(dataset))
        for epoch in range(len(checkpoints.checkpoints), args.epochs):
            for _ in range(args.steps_per_epoch):
                loss = coordinator.schedule(step, (batches,))
            coordinator.join()
            print(f"epoch {epoch + 1}: loss {loss.fetch():.4f}", flush=True)
            checkpoints.save()

        verdict = Path(f"{checkpoints.latest_checkpoint}.accuracy")
        while not verdict.exists():
            time.sleep(1)
        print("final accuracy", verdict.read_text(), flush=True)


    if role == "chief":
        train()
    elif role == "evaluator":
        evaluate()
    else:
        tf.distribute.Server(cluster, job_name=role, task_index=index, protocol="grpc").join()
