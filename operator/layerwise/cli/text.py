"""Users' text on a terminal."""

from rich.text import Text

_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}


def plain(text: str, style: str = "") -> Text:
    """Shown as it is: neither rich's markup nor the terminal's control codes take effect."""
    return Text(text.translate(_ESCAPES), style=style)
