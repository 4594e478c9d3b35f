"""The source of the chart's Grafana dashboards. `python -m scripts.dashboards` writes their JSON."""
