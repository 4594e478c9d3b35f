# A Kubeflow TFJob on MultiWorkerMirroredStrategy, with no chief. The program knows nothing of Layerwise.
#
#   layerwise convert manifests/examples/tfjob-multi-worker.yaml | kubectl apply -f -
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: multi-worker
spec:
  tfReplicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template: &pod
        spec:
          terminationGracePeriodSeconds: 1  # Python ignores SIGTERM as a container's first process
          containers:
          - name: tensorflow
            image: tensorflow/tensorflow:2.22.1
            command: [python, /program/train.py]
            args: [--steps, "200"]
            resources:
              requests: {cpu: 100m, memory: 512Mi}
              limits: {cpu: 1, memory: 1Gi}
            volumeMounts:
            - {name: program, mountPath: /program}
          volumes:
          - {name: program, configMap: {name: multi-worker-program}}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: multi-worker-program
data:
  train.py: |
    import argparse

    import keras
    import numpy as np
    import tensorflow as tf

    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    BATCH = 64

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        hidden = [keras.layers.Dense(256, activation="relu", name=f"hidden{n}") for n in (1, 2)]
        model = keras.Sequential([keras.Input((32,)), *hidden, keras.layers.Dense(10, name="logits")])
        optimizer = keras.optimizers.SGD(0.05)
        optimizer.build(model.trainable_variables)


    def dataset(context):
        """Noisy points around ten centres, drawn anew for each worker."""
        centres = np.random.default_rng(0).normal(size=(10, 32))
        random = np.random.default_rng(1 + context.input_pipeline_id)
        labels = random.integers(10, size=2048)
        points = (centres[labels] + random.normal(size=(2048, 32))).astype("float32")
        share = context.get_per_replica_batch_size(BATCH)
        return tf.data.Dataset.from_tensor_slices((points, labels)).repeat().batch(share)


    def replica_step(x, y):
        with tf.GradientTape() as tape:
            losses = keras.losses.sparse_categorical_crossentropy(y, model(x, training=True), from_logits=True)
            loss = tf.nn.compute_average_loss(losses)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss


    @tf.function
    def step(batches):
        return strategy.reduce("SUM", strategy.run(replica_step, next(batches)), axis=None)


    batches = iter(strategy.distribute_datasets_from_function(dataset))
    for number in range(1, args.steps + 1):
        loss = step(batches)
        if number % 50 == 0:
            print(f"step {number}: loss {float(loss):.4f}", flush=True)
