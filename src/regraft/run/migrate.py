"""Reads what release 0.1 stored under ROOT, and gives it the form that today's code expects.

Nothing here writes: a file takes today's form when regraft next has a reason to change it. docs/guarantees.md lists
the stored formats. Manifests and undo records are read in `graft`, which must work without a run.
"""

import json
from collections import namedtuple
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from regraft.core.keys import literal_key
from regraft.core.storage import read_json
from regraft.graft.manifest import InputRecord
from regraft.graft.options import GraftOptions
from regraft.run.marks import Marks
from regraft.run.ranking import keep_gain_for

# Marks

MARKS_THAT_BECAME_ENTRIES = (
    *("failed", "launched", "finished", "exporting"),
    *("identity", "publishing", "backing-up", "published", "backed-up", "undo-backed-up"),
)
_BACKUP_AREAS = {"backed-up": "resume", "undo-backed-up": "undo"}


class _Mark(NamedTuple):
    time_ns: int
    kind: str
    key: str
    text: str


def entries_from_marks(marks: Marks, name: str) -> dict[str, Any]:
    """Builds the entries of a model's record, or the run's, from the mark files in which release 0.1 kept them."""
    entries: dict[str, Any] = {}

    def entry(key: str) -> dict[str, Any]:
        found: dict[str, Any] = entries.setdefault(key, {})
        return found

    for mark in sorted(_earlier_marks(marks, name)):
        match mark.kind:
            case "failed":
                entry("graft").update(key=mark.key, message=mark.text)
            case "launched":
                entry("launches").setdefault("batches", {})[mark.key] = mark.text
            case "finished":
                entry("finished").setdefault("settings", []).append(mark.key)
                entry("finished")["time_ns"] = mark.time_ns
            case "exporting":
                grafts, types, judge = mark.key.split("-")
                entry("export").update(grafts=grafts, types=types.split("+"), judged_with=judge)
            case "identity":
                entry("destinations")["run_id"] = mark.key
            case "publishing":
                to, _, grafts = mark.key.rpartition("-")
                entry("destinations").update(to=to, grafts=grafts, published=_published_in_order(marks.root))
            case "backing-up":
                entry("destinations")["backup"] = mark.key
            case "published":
                entry("publish")["receipt"] = _receipt(mark)
            case _:
                if receipt := _receipt(mark):
                    entry("backup").setdefault("receipts", {})[_BACKUP_AREAS[mark.kind]] = receipt
    return entries


def _earlier_marks(marks: Marks, name: str) -> Iterator[_Mark]:
    for kind, key, path in marks.files(name):
        if kind in MARKS_THAT_BECAME_ENTRIES:
            with suppress(FileNotFoundError):
                yield _Mark(path.stat().st_mtime_ns, kind, key, path.read_text(errors="replace"))


def _published_in_order(root: Path) -> list[str]:
    marks = Marks(root)
    published = [
        (mark.time_ns, name)
        for name in marks.names()
        for mark in _earlier_marks(marks, name)
        if mark.kind == "published"
    ]
    return [name for _, name in sorted(published)]


def _receipt(mark: _Mark) -> dict[str, str] | None:
    with suppress(ValueError, TypeError):
        url, folder, seal = json.loads(mark.text)
        return {"key": mark.key, "url": url, "folder": folder, "seal": seal}
    return None


# regraft-run.json and merge.json

_DEFAULTS_OF_VERSION_1 = {
    "retention.undo": "rounded",
    "export.gate": False,
    "tune.keep_gain": 0,
    "graft.search.metric": "domain_loss",
    "data.replay.most_tokens": 2_000_000,
}
_REMOVED_KEYS = ("publish.hold_for_undo",)


def settings_from_version_1(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns settings that were stored in format 1, without the defaults of that time and without removed keys.

    Format 1 stored every key, so an old default would look like the user's choice. Dropping it lets today's default
    apply.
    """
    for name, earlier_default in _DEFAULTS_OF_VERSION_1.items():
        section, key = _section_of(settings, name)
        if key in section and section[key] == earlier_default:
            del section[key]
    for name in _REMOVED_KEYS:
        section, key = _section_of(settings, name)
        section.pop(key, None)
    return settings


def _section_of(settings: dict[str, Any], dotted_name: str) -> tuple[dict[str, Any], str]:
    *path, key = dotted_name.split(".")
    for name in path:
        settings = settings[name] if isinstance(settings.get(name), dict) else {}
    return settings, key


# Scores and the result of `tune`


def earlier_default_metric(measured: Collection[str], last: str = "instructions") -> str:
    """Returns the metric by which release 0.1 ranked if the user named none. Stored keys and files hold it."""
    return next((name for name in ("knowledge", "domain_loss") if name in measured), last)


def scores(stored: Any) -> Any:
    """Converts a model's scores, as release 0.1 stored them, to today's form. Other values are returned unchanged.

    Release 0.1 stored the ranking metric as `ranked_by`, even if it was only the default. Today's `best_by` is set only
    if that metric differs from the default, which shows that the user chose it.
    """
    if not (isinstance(stored, dict) and stored.get("ranked_by")):
        return stored
    is_chosen = stored["ranked_by"] != earlier_default_metric(stored.get("metrics") or ())
    return stored | {"best_by": stored["ranked_by"] if is_chosen else None}


def tuning(stored: Any) -> Any:
    """Converts the result of a tuning search, as release 0.1 stored it, to today's form.

    Its `keep` and `metric` become `criteria`. Release 0.1 stored `metric` even if it was only the default, so it is
    taken over only if it differs from that default. A result in any other form is returned unchanged.
    """
    if not (isinstance(stored, dict) and stored.keys() >= {"metric", "keep", "instruct"}):
        return stored
    is_chosen = stored["metric"] != earlier_default_metric(stored["instruct"], last="questions")
    metric = stored["metric"] if is_chosen else None
    return stored | {"criteria": {"metric": metric, "keep": stored["keep"], "keep_gain": keep_gain_for(metric)}}


# Keys. The first release hashed the reprs of classes with these names and fields.

_CLASSES_OF_VERSION_1: dict[str, Any] = {
    "InputRecord": namedtuple("InputRecord", "location fingerprint"),
    "Rule": namedtuple("Rule", "match keep scale"),
    "GraftOptions": namedtuple(
        "GraftOptions", "scale save_dtype rules allow_partial allow_unrelated rope special_token_rows search"
    ),
}


def earlier_graft_key(inputs: Mapping[str, InputRecord], options: GraftOptions) -> str:
    """Returns the key under which the first release remembered that a graft with these inputs had failed."""
    rules = tuple(_as_version_1("Rule", rule) for rule in options.rules)
    return literal_key((_inputs_as_version_1(inputs), _as_version_1("GraftOptions", options)._replace(rules=rules)))


def earlier_inputs_key(inputs: Mapping[str, InputRecord]) -> str:
    """Returns the key under which the first release stored the scores of the base and the instruct model."""
    return ascii(_inputs_as_version_1(inputs))


def earlier_measuring_keys(settings: object, share: object, sources: object, stamps: object) -> list[str]:
    """Returns the keys under which release 0.1 may have stored scores that were measured with these settings.

    `share` describes the held-out share of the data. Release 0.1 hashed 0 and 0.0 differently, so 0 gives two keys.
    """
    return [literal_key((settings, spelling, sources, stamps)) for spelling in ((0, 0.0) if share == 0 else (share,))]


def _inputs_as_version_1(inputs: Mapping[str, InputRecord]) -> list[tuple[str, object]]:
    return [(role, _as_version_1("InputRecord", inputs[role])) for role in sorted(inputs)]


def _as_version_1(name: str, value: object) -> Any:
    kind = _CLASSES_OF_VERSION_1[name]
    return kind(*(getattr(value, field) for field in kind._fields))


# Generated texts


def earlier_synthesis_report(path: Path) -> dict[str, Any] | None:
    """Returns the report in `path` if release 0.1 wrote it at the end of a synthesis, and else None."""
    stored = read_json(path)
    return stored if stored.get("format_version") == 1 and "files" in stored else None
