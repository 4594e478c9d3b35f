"""The loss, metrics, optimizer and schedule of a job."""
