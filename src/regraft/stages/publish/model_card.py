"""Writes the model card, which says where a graft came from and how it scored."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import yaml

from regraft.core.masking import masked, secret_keys
from regraft.graft.manifest import InputRecord, Manifest
from regraft.graft.options import kind_of
from regraft.graft.public import public_manifest, without_paths
from regraft.run.attempts import AttemptRecord
from regraft.run.scores import Scores

CARD = "README.md"
SIGNATURE = "<!-- Written by regraft. Remove this line to keep your edits. -->"
_INVENTS = (
    "Used alone, this model invents answers. It cannot tell what its training documents leave out, and it answers such "
    "questions as confidently as any other. `regraft chat MODEL --documents FOLDER` answers from the documents, names "
    "the files, and declines a question that they do not cover."
)
_SHOWN = ("tokens", "freeze", "from_scratch", "weights_dtype", "offload")
_LABEL = re.compile(
    r"(^|[._])(name|project|prefix|uuid|id|dir|path)$"
)  # People put their own and their hosts' names there.


def model_card(
    name: str,
    manifest: Manifest,
    scores: dict[str, Scores],
    repository: str | None,
    subfolder: str,
    attempts: Sequence[AttemptRecord] = (),
) -> bytes:
    """Returns a graft's model card as Markdown.

    `scores` has a table column for the graft, and one for each reference model.
    """
    manifest = public_manifest(manifest)
    models = (record for role, record in manifest.inputs.items() if kind_of(role) in ("base", "instruct", "model"))
    parents = dict.fromkeys(record.location.partition("@")[0] for record in models)
    metadata = {"library_name": "transformers", "tags": ["regraft"]}
    if on_the_hub := [parent for parent in parents if "/" in parent and not parent.startswith("/")]:
        metadata["base_model"] = on_the_hub
    is_graft, options = manifest.kind == "graft", manifest.options
    scales = {role: f", at scale {further.scale:g}" for role, further in options.plus_by_role.items()}
    origin = [[role, _origin(record) + scales.get(role, "")] for role, record in manifest.inputs.items()]
    if manifest.is_blend:
        origin.append(["domain scale", f"{options.domain_scale:g}"])
    if is_graft:
        origin.append(["scale", f"{options.scale:g}"])
    origin += [["dtype", options.save_dtype], ["made", manifest.created]]
    origin.append(["published by", f"regraft {version('regraft')}"])
    origin += [["rule", f"{rule.match}: {rule.keep or rule.scale}"] for rule in options.rules]
    parts = [
        f"---\n{yaml.safe_dump(metadata)}---\n{SIGNATURE}",
        f"# {_text(name)}",
        _what_it_is(manifest),
        _table(["origin", ""], origin),
        "## Scores",
        _scores(scores),
    ]
    if is_graft:
        parts += ["## Limits", _INVENTS]
    if attempts:
        parts += ["## Training", *map(_attempt, attempts)]
    if warnings := manifest.report.warnings:
        parts += ["## Warnings", "\n".join(f"- {_text(warning)}" for warning in warnings)]
    if repository:
        where = f", subfolder={subfolder!r}" if subfolder else ""
        parts += ["## Loading", f"    AutoModelForCausalLM.from_pretrained({repository!r}{where})"]
    return ("\n\n".join(parts) + "\n").encode(errors="replace")


def _what_it_is(manifest: Manifest) -> str:
    if manifest.kind != "graft":
        return "A Megatron checkpoint, exported to transformers. No instruction residual was added."
    if "base" in manifest.inputs and manifest.inputs["base"] == manifest.inputs.get("instruct"):
        return "An instruct model, after continued training."
    return "A checkpoint of continued training, plus the instruction residual: instruct weights minus base weights."


def _origin(record: InputRecord) -> str:
    return Path(record.location).name if record.location.startswith("/") else record.pinned


def _attempt(attempt: AttemptRecord) -> str:
    train, data = (attempt.settings.get(section, {}) for section in ("train", "data"))
    settings = (
        {key: value for key, value in train.items() if key in _SHOWN}
        | train.get("args", {})
        | train.get("megatron", {})
    )
    settings |= {f"data.{key}": value for key, value in data.items()}
    # A card may be public, so it names no folder and no address. Earlier releases let secrets into the record.
    shown = (
        f"{key} {value}"
        for key, value in settings.items()
        if not ("/" in str(value) or _LABEL.search(key) or any(secret_keys({key: value})))
    )
    rows = [["hardware", attempt.hardware], ["launch", attempt.launch]]
    rows.append(["versions", ", ".join(f"{name} {number}" for name, number in attempt.versions.items())])
    rows.append(["settings", masked(", ".join(shown))])
    rows += [[name, without_paths(fingerprint)] for name, fingerprint in attempt.fingerprints.items()]
    return _table([f"from step {attempt.from_step}", attempt.started], rows)


def _scores(scores: dict[str, Scores]) -> str:
    """Returns the table of scores, without the columns that were measured otherwise than the first."""
    first = next(iter(scores.values()), Scores())
    if not first.metrics:
        return "It was not scored."
    scores = {name: column for name, column in scores.items() if column.measured_with == first.measured_with}
    rows = [[name, *(str(column.metrics.get(name, "")) for column in scores.values())] for name in first.metrics]
    return _table(["with 95% intervals", *scores], rows)


def _table(head: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def _text(text: str) -> str:
    """Escapes what Markdown would read as markup. An underscore inside a word needs no escape."""
    special = r"[\\`*\[\]<>|&#!~$]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])"
    return re.sub(special, lambda found: f"&#{ord(found[0])};", " ".join(text.split()))
