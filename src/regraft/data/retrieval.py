"""Searches passages by BM25, with SQLite's FTS5. The index is a temporary file, so memory use stays flat."""

import math
import sqlite3
from collections.abc import Iterable, Iterator, Sequence

from regraft.data.passages import Passage
from regraft.data.wording import words

_TABLE = (
    "CREATE VIRTUAL TABLE passages USING "
    "fts5(source UNINDEXED, title UNINDEXED, text UNINDEXED, page UNINDEXED, words, tokenize=porter)"
)
_SEARCH = "SELECT source, title, text, page FROM passages WHERE passages MATCH ? ORDER BY bm25(passages), rowid"
_BEST = "SELECT rowid, source, title, text, page FROM passages WHERE passages MATCH ? ORDER BY rank, rowid LIMIT ?"
_COUNT = "SELECT count(*) FROM passages WHERE passages MATCH ?"
# Among a few passages, every word that they hold would seem common. So IDF counts this many more, which hold no word.
_IMAGINED_PASSAGES = 100


class Index:
    """A search index over passages. Close it after use."""

    def __init__(self, passages: Iterable[Passage]) -> None:
        self._database = sqlite3.connect("")
        self._database.execute(_TABLE)
        rows = ((*map(_storable, passage[:3]), passage.page, " ".join(words(passage.titled()))) for passage in passages)
        self.size = self._database.executemany("INSERT INTO passages VALUES (?, ?, ?, ?, ?)", rows).rowcount

    def search(self, question: str, holding: str = "") -> Iterator[Passage]:
        """Yields the passages that match a question, the best first.

        With `holding`, only passages that contain that phrase are yielded.
        """
        phrase = " ".join(words(holding))
        if terms := " OR ".join(f'"{term}"' for term in [*dict.fromkeys(words(question)), phrase] if term):
            query = f'"{phrase}" AND ({terms})' if phrase else terms
            yield from (Passage(*row) for row in self._database.execute(_SEARCH, [query]))

    def best(self, terms: Sequence[str], count: int) -> list[tuple[Passage, set[str]]]:
        """Returns the `count` passages that match some words best, each with those of the words that it holds."""

        def holds(row: int, term: str) -> bool:
            return bool(self._database.execute(f"{_COUNT} AND rowid = ?", [f'"{term}"', row]).fetchone()[0])

        query = " OR ".join(f'"{term}"' for term in terms)
        found = self._database.execute(_BEST, [query, count]).fetchall() if terms else []
        return [(Passage(*fields), {term for term in terms if holds(row, term)}) for row, *fields in found]

    def rarity(self, term: str) -> float:
        """Returns a word's inverse document frequency (IDF). It is highest for a word that no passage holds."""
        return math.log((self.size + _IMAGINED_PASSAGES + 1) / (self.count(term) + 0.5))

    def count(self, term: str) -> int:
        """Returns how many passages hold a word, in any of its English forms."""
        return int(self._database.execute(_COUNT, [f'"{term}"']).fetchone()[0])

    def has_together(self, phrase: str, term: str) -> bool:
        """True if one passage holds both a phrase and a word."""
        query = f'"{" ".join(words(phrase))}" AND "{term}"'
        return bool(self._database.execute(_COUNT, [query]).fetchone()[0])

    def close(self) -> None:
        self._database.close()


def _storable(text: str) -> str:
    """Replaces the characters that SQLite cannot store. A file's name need not be valid UTF-8."""
    return text.encode(errors="replace").decode()
