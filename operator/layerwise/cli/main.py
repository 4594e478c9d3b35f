"""The `layerwise` command."""

import sys

import typer

from layerwise.api.errors import LayerwiseError
from layerwise.cli import cluster, convert, operator, planning, serving, training
from layerwise.cli.failure import print_error
from layerwise.cli.kube import flags_after_command

app = typer.Typer(
    help="Train a Keras model with each layer placed on the hardware that suits it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for commands in (training, planning, serving, cluster, convert, operator):
    app.add_typer(commands.app)


def main() -> None:
    try:
        app(args=flags_after_command(sys.argv[1:]))
    except LayerwiseError as error:
        print_error(error)
        sys.exit(error.exit_code)
