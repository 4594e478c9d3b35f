"""Names of the Kubernetes objects that belong to a job, shared by the operator and the commands that read them."""

from layerwise.api.base import GROUP

PLURAL = "trainingjobs"

JOB_LABEL = f"{GROUP}/job-name"
ROLE_LABEL = f"{GROUP}/role"
INDEX_LABEL = f"{GROUP}/index"

# Keys of the record's binaryData. Each value is the document's JSON, gzipped.
GRAPH_KEY = "graph.json.gz"
PLAN_KEY = "plan.json.gz"
REPORT_KEY = "report.json.gz"


def record_name(job_name: str) -> str:
    """The ConfigMap in which the operator keeps a job's graph, plan and latest report."""
    return f"{job_name}-record"
