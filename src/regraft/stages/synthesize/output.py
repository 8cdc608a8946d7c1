"""ROOT/synthetic: a JSONL file for each kind of text, and the report."""

import json
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from regraft.core.errors import InputError
from regraft.core.formatting import counted
from regraft.data.edits import put_in_place
from regraft.stages.synthesize.plan import Synthesis
from regraft.stages.synthesize.tasks import Output

FORMAT_VERSION = 1


@dataclass
class Tally:
    path: str
    kept: int = 0
    tokens: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    barren: int = 0  # Passages that gave nothing.
    is_new: bool = False  # No file held the same before.

    def __str__(self) -> str:
        size = f", of {self.tokens:,} tokens" * bool(self.tokens)
        return f"{self.path}: kept {self.kept:,}{size}; {self.drops}"

    @property
    def drops(self) -> str:
        causes = "; ".join(f"{cause}: {count:,}" for cause, count in self.dropped.items())
        return f"dropped {sum(self.dropped.values()):,}" + f" ({causes})" * bool(causes)


@dataclass
class Report:
    generator: str | None
    passages: int = 0
    source_tokens: int = 0
    budget: int = 0
    asked: int = 0  # Replies that this run has had written. The rest came from the journal.
    files: dict[str, Tally] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        source = [f"{counted(self.passages, 'passage')} of {self.source_tokens:,} tokens"] * bool(self.passages)
        new = counted(self.asked, "reply is new", "replies are new")
        return ["; ".join([*source, new]), *map(str, self.files.values())]


def write_rows(plan: Synthesis, name: str, outputs: Iterable[Output], fix: str) -> Tally:
    """Writes the file `name` under ROOT. What the user has edited in it stays."""
    path = plan.root / name
    tally, dropped, draft = Tally(str(path)), Counter[str](), path.with_name(f".{path.name}.draft")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for output in outputs:
                file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in output.rows)
                tally.kept, tally.tokens = tally.kept + len(output.rows), tally.tokens + output.tokens
                tally.barren += not output.rows
                dropped += output.dropped
            file.flush()
            os.fsync(file.fileno())
        tally.dropped = dict(dropped.most_common())
        if not tally.kept:
            raise InputError(f"{path}: nothing is fit to keep: {tally.drops}. {fix}.")
        tally.is_new = put_in_place(draft, plan.root, name, plan.earlier_runs)
    finally:
        draft.unlink(missing_ok=True)
    return tally
