"""Searches passages by BM25, with SQLite's FTS5. The index is a temporary file, so memory use stays flat."""

import sqlite3
from collections.abc import Iterable, Iterator

from regraft.data.passages import Passage
from regraft.data.wording import words

_TABLE = (
    "CREATE VIRTUAL TABLE passages USING "
    "fts5(source UNINDEXED, title UNINDEXED, text UNINDEXED, page UNINDEXED, words, tokenize=porter)"
)
_SEARCH = "SELECT source, title, text, page FROM passages WHERE passages MATCH ? ORDER BY bm25(passages), rowid"


class Index:
    """A search index over passages. Close it after use."""

    def __init__(self, passages: Iterable[Passage]) -> None:
        self._database = sqlite3.connect("")
        self._database.execute(_TABLE)
        rows = ((*map(_storable, passage[:3]), passage.page, " ".join(words(passage.titled()))) for passage in passages)
        self._database.executemany("INSERT INTO passages VALUES (?, ?, ?, ?, ?)", rows)

    def search(self, question: str, holding: str = "") -> Iterator[Passage]:
        """Yields the passages that match a question, the best first.

        With `holding`, only passages that contain that phrase are yielded.
        """
        phrase = " ".join(words(holding))
        if terms := " OR ".join(f'"{term}"' for term in [*dict.fromkeys(words(question)), phrase] if term):
            query = f'"{phrase}" AND ({terms})' if phrase else terms
            yield from (Passage(*row) for row in self._database.execute(_SEARCH, [query]))

    def close(self) -> None:
        self._database.close()


def _storable(text: str) -> str:
    """Replaces the characters that SQLite cannot store. A file's name need not be valid UTF-8."""
    return text.encode(errors="replace").decode()
