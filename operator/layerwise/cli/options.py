"""Arguments that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"


JobArgument = Annotated[Path, typer.Argument(metavar="JOB", help="A TrainingJob manifest.", show_default=False)]
FormatOption = Annotated[Format, typer.Option("-o", "--format", case_sensitive=False, help="How to print the result.")]
NodesOption = Annotated[Path | None, typer.Option("--nodes", help="What `kubectl get nodes -o yaml` prints.")]
