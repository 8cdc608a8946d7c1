"""BM25 over passages, by SQLite's FTS5. The index is a temporary file, so memory does not grow with the corpus."""

import sqlite3
from collections.abc import Iterable, Iterator

from regraft.data.passages import Passage
from regraft.data.wording import words

_TABLE = (
    "CREATE VIRTUAL TABLE passages USING "
    "fts5(source UNINDEXED, title UNINDEXED, text UNINDEXED, words, tokenize=porter)"
)
_SEARCH = "SELECT source, title, text FROM passages WHERE passages MATCH ? ORDER BY bm25(passages), rowid"


class Index:
    def __init__(self, passages: Iterable[Passage]) -> None:
        self._database = sqlite3.connect("")
        self._database.execute(_TABLE)
        rows = ((*map(_storable, each), " ".join(words(each.titled()))) for each in passages)
        self._database.executemany("INSERT INTO passages VALUES (?, ?, ?, ?)", rows)

    def search(self, question: str, holding: str = "") -> Iterator[Passage]:
        """The best first. With `holding`, only those that have those words in a row."""
        phrase = " ".join(words(holding))
        if terms := " OR ".join(f'"{term}"' for term in [*dict.fromkeys(words(question)), phrase] if term):
            query = f'"{phrase}" AND ({terms})' if phrase else terms
            yield from (Passage(*row) for row in self._database.execute(_SEARCH, [query]))

    def close(self) -> None:
        self._database.close()


def _storable(text: str) -> str:
    """A file's name need not be UTF-8."""
    return text.encode(errors="replace").decode()
