"""Writes the files in ROOT/synthetic, one JSONL file for each kind of text, and describes them in a report."""

import json
import os
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from regraft.core.formatting import counted
from regraft.data.edits import put_in_place
from regraft.stages.synthesize.plan import Synthesis
from regraft.stages.synthesize.tasks import Output, UselessRepliesError, advice_for

FORMAT_VERSION = 2
_REFUSALS_NAMED, _SENTENCES_NAMED = 10, 200
_MIXED_AT_ONCE = 256


@dataclass
class Tally:
    """Counts what was kept in one file, and what was dropped."""

    path: str
    kept: int = 0
    tokens: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    barren: int = 0  # How many passages gave nothing to keep.
    is_new: bool = False  # True if the file's content has changed.
    refusals: list[str] = field(default_factory=list)  # The first passages about which the server refused a request.
    left_out: int = 0  # How many of the documents' sentences no generated text covers.
    left_out_sentences: list[str] = field(default_factory=list)  # The first of them.

    def __str__(self) -> str:
        size = f", of {self.tokens:,} tokens" if self.tokens else ""
        gaps = f"; no generated text covers {counted(self.left_out, 'sentence')}" if self.left_out else ""
        return f"{self.path}: kept {self.kept:,}{size}; {self.drops}{gaps}"

    @property
    def drops(self) -> str:
        causes = "; ".join(f"{cause}: {count:,}" for cause, count in self.dropped.items())
        total = f"dropped {sum(self.dropped.values()):,}"
        return f"{total} ({causes})" if causes else total


@dataclass
class Report:
    """What the stage has done. It is stored as ROOT/synthetic/report.json."""

    generator: str | None
    passages: int = 0
    source_tokens: int = 0
    budget: int = 0
    replay_budget: int = 0
    asked: int = 0  # How many replies were written this time. The others came from the journal.
    files: dict[str, Tally] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        source = [f"{counted(self.passages, 'passage')} of {self.source_tokens:,} tokens"] if self.passages else []
        new = counted(self.asked, "reply is new", "replies are new")
        return ["; ".join([*source, new]), *map(str, self.files.values())]


def mixed(outputs: Iterable[Output]) -> Iterator[Output]:
    """Yields the outputs with their rows shuffled among their neighbours'. Each keeps its number of rows.

    The trainer packs neighbouring texts into one sequence, and a step should not be about one passage alone.
    """
    remaining = iter(outputs)
    while group := list(islice(remaining, _MIXED_AT_ONCE)):
        rows = [row for output in group for row in output.rows]
        shuffled = iter(sorted(rows, key=lambda row: zlib.crc32(row["text"].encode(errors="replace"))))
        for output in group:
            output.rows = list(islice(shuffled, len(output.rows)))
            yield output


def write_rows(plan: Synthesis, name: str, outputs: Iterable[Output], fix: str, fewest: int = 1) -> Tally:
    """Writes the rows to the file `name` under ROOT, and keeps the user's edits to that file.

    If fewer than `fewest` of the outputs have a row, it raises an error. `fix` is its usual advice.
    """
    path = plan.root / name
    fruitful = 0
    tally, dropped, draft = Tally(str(path)), Counter[str](), path.with_name(f".{path.name}.draft")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for output in outputs:
                file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in output.rows)
                tally.kept, tally.tokens = tally.kept + len(output.rows), tally.tokens + output.tokens
                tally.barren += not output.rows
                tally.left_out += len(output.left_out)
                tally.left_out_sentences += output.left_out[: _SENTENCES_NAMED - len(tally.left_out_sentences)]
                fruitful += bool(output.rows)
                dropped += output.dropped
                if output.refusal and len(tally.refusals) < _REFUSALS_NAMED:
                    tally.refusals.append(output.refusal)
            file.flush()
            os.fsync(file.fileno())
        tally.dropped = dict(dropped.most_common())
        if fruitful < fewest:
            most = f"{tally.barren:,} of {tally.barren + fruitful:,} passages got no text"
            said = f" The server refused {tally.refusals[0]}." if tally.refusals else ""
            outcome = most if fruitful else "nothing is fit to keep"
            raise UselessRepliesError(f"{path}: {outcome}: {tally.drops}.{said} {advice_for(dropped, fix)}.")
        tally.is_new = put_in_place(draft, plan.root, name, plan.earlier_runs)
    finally:
        draft.unlink(missing_ok=True)
    return tally
