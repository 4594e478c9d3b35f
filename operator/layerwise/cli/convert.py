"""The command that converts TFJobs."""

import sys
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def convert(
    tfjob: Annotated[Path, typer.Argument(metavar="TFJOB", help="A manifest, or - for standard input.")],
    drop: Annotated[
        list[str] | None, typer.Option(metavar="FIELD", help="Leave out a field that would be refused. Repeatable.")
    ] = None,
) -> None:
    """Print Kubeflow TFJobs as TrainingJobs. Other objects in the file pass through."""
    from layerwise.api.manifest import read_objects
    from layerwise.convert.documents import convert_objects, to_yaml

    conversion = convert_objects(read_objects(tfjob), drop or ())
    for note in conversion.notes:
        print(f"note: {note}", file=sys.stderr)
    print(to_yaml(conversion.objects), end="")
