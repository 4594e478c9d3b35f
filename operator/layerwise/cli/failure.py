"""How a failure is shown."""

import sys

from layerwise.api.errors import LayerwiseError
from layerwise.cli.text import plain


def print_error(error: LayerwiseError) -> None:
    print("error:", "\n".join(plain(line).plain for line in str(error).splitlines()), file=sys.stderr)
