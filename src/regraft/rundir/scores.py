"""ROOT/.regraft/scores-v1: each graft's scores, and the gate's verdict on it."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from regraft.graft.manifest import Manifest
from regraft.keys import literal_key
from regraft.layouts.model_files import GRAFT_FOLDER, LOG_FILE
from regraft.storage import replace_file

BEST = "best"


class Measure(BaseModel):
    """With its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"


class Sample(BaseModel):
    prompt: str
    reply: str
    passed: bool


class Measurements(BaseModel):
    metrics: dict[str, Measure] = {}
    samples: list[Sample] = []


class Scores(Measurements):
    model: str = ""  # Identifies what was scored.
    measured_with: str = ""
    judged_with: str = ""
    gate_failures: list[str] = []
    ranked_by: str = ""
    movement: dict[str, dict[str, float]] = {}  # By cause, and then by layer.


def higher_is_better(metric: str) -> bool:
    return not metric.endswith(("loss", "perplexity", "bits_per_byte"))


def content_key(manifest: Manifest) -> str:
    files = sorted((name, record.hash) for name, record in manifest.files.items() if name != LOG_FILE)
    return literal_key(files)


def read_scores(root: Path, name: str) -> Scores | None:
    try:
        return Scores.model_validate_json(_path(root, name).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValidationError:  # A damaged verdict is no verdict.
        return Scores()


def write_scores(root: Path, name: str, scores: Scores) -> None:
    replace_file(_path(root, name), scores.model_dump_json(indent=1).encode())


def expect_scores(root: Path, name: str) -> None:
    """From here on, any command knows that a verdict is still to come."""
    if read_scores(root, name) is None:
        write_scores(root, name, Scores())


def forget_scores(root: Path, name: str) -> None:
    _path(root, name).unlink(missing_ok=True)
    if (root / BEST).is_symlink() and (root / BEST).readlink() == Path(name, GRAFT_FOLDER):
        (root / BEST).unlink()


def reference_name(role: str) -> str:
    return f"reference-{role}"


def references_of(root: Path) -> dict[str, Scores]:
    return {role: scores for role in ("base", "instruct") if (scores := read_scores(root, reference_name(role)))}


def best_of(all_scores: Mapping[str, Scores]) -> str | None:
    """Among those that passed the gate. `all_scores` are oldest first, and the later wins a tie."""
    metric = next((scores.ranked_by for scores in reversed(list(all_scores.values()))), "")
    sign = 1 if higher_is_better(metric) else -1
    passed = [name for name, scores in all_scores.items() if not scores.gate_failures and metric in scores.metrics]
    return max(reversed(passed), key=lambda name: sign * all_scores[name].metrics[metric].value, default=None)


def link_best(root: Path, name: str | None) -> None:
    """A `best` that is not our link is the user's, and stays."""
    link, draft = root / BEST, root / f".{BEST}.{os.getpid()}"
    if os.path.lexists(link) and not (link.is_symlink() and link.readlink().parts[1:] == (GRAFT_FOLDER,)):
        return
    if name is None:
        link.unlink(missing_ok=True)
        return
    with suppress(PermissionError):  # Not every file system has symlinks.
        draft.symlink_to(Path(name, GRAFT_FOLDER))
        draft.replace(link)


def _path(root: Path, name: str) -> Path:
    return root / ".regraft" / "scores-v1" / f"{name}.json"
