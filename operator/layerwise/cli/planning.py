"""Commands that read nodes and make plans."""

import typer

app = typer.Typer()
