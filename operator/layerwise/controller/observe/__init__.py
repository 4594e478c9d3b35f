"""What the operator knows of jobs, pods, nodes and reports."""
