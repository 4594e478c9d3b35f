"""The operator. `reconcile` tells the life of a job; `main` wires it to the cluster."""
