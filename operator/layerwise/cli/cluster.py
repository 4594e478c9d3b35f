"""Commands that read jobs on a cluster."""

import typer

app = typer.Typer()
