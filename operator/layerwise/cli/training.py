"""Commands that inspect and train a model."""

import typer

app = typer.Typer()
