"""TFJobs in the forms that people have, for the converter's tests."""

from copy import deepcopy

CONTAINER = {"name": "tensorflow", "image": "example/train:1"}


def role(container=None, pod=None, **fields):
    return {"template": {"spec": {"containers": [{**CONTAINER, **(container or {})}], **(pod or {})}}, **fields}


def tfjob(roles=None, metadata=None, api_version="kubeflow.org/v1", **spec):
    return deepcopy(
        {
            "apiVersion": api_version,
            "kind": "TFJob",
            "metadata": metadata or {"name": "mnist"},
            "spec": {"tfReplicaSpecs": roles or {"Worker": role()}, **spec},
        }
    )


LISTED = {
    "apiVersion": "tensorflow.org/v1alpha1",
    "kind": "TfJob",
    "metadata": {"name": "listed"},
    "spec": {
        "RuntimeId": "x7k2",
        "schedulerName": "batch",
        "terminationPolicy": {"chief": {"replicaName": "MASTER", "replicaIndex": 0}},
        "replica_specs": [
            role(pod={"restartPolicy": "OnFailure"}),
            role(tf_replica_type="WORKER", replicas=3, tfPort=3333),
            role(tfReplicaType="PS", tfPort=2222),
        ],
    },
}

# As `kubectl get -o yaml` prints one that Kueue has not admitted yet.
FROM_A_CLUSTER = {
    **tfjob(
        {"Chief": role(), "Worker": role({"volumeMounts": None, "resources": {"limits": {"cpu": 1}}}, replicas=2)},
        {
            "name": "tuned-x7k2p",
            "generateName": "tuned-",
            "uid": "0b9d6f0e-6f0c-4f43-9d5e-2f4a4a1c7a11",
            "resourceVersion": "4711",
            "generation": 2,
            "creationTimestamp": "2025-03-01T10:00:00Z",
            "managedFields": [{"manager": "kubectl"}],
            "finalizers": ["example.org/guard"],
            "labels": {"kueue.x-k8s.io/queue-name": "research", "team": "vision"},
            "annotations": {"kubectl.kubernetes.io/last-applied-configuration": "{}", "owner": "vision"},
        },
        runPolicy={"suspend": True, "cleanPodPolicy": "None", "managedBy": "kubeflow.org/training-operator"},
        successPolicy="",
    ),
    "status": {"conditions": [{"type": "Suspended", "status": "True"}]},
}
