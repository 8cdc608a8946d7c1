"""The limits on the size of a document, which is held in memory while it is converted."""

from pathlib import Path

from regraft.core.settings import OFFICE_SUFFIXES
from regraft.data.streams import kind_of

ARCHIVES = (*OFFICE_SUFFIXES, ".epub")
MOST_MARKUP_BYTES = 50_000_000
MOST_UNPACKED_MARKUP_BYTES = 200_000_000
MOST_UNPACKED_BYTES = 1_000_000_000
_MOST_BYTES_WITH_PICTURES = 500_000_000


def most_bytes(path: Path) -> int:
    """Returns the most bytes that a file of this format may have."""
    return _MOST_BYTES_WITH_PICTURES if kind_of(path) in (*ARCHIVES, ".pdf", ".ipynb") else MOST_MARKUP_BYTES
