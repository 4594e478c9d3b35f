"""The command that converts TFJobs."""

import typer

app = typer.Typer()
