"""The command that runs the operator."""

import typer

app = typer.Typer()
