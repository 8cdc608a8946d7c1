"""Builds a graft's tokenizer: the checkpoint's vocabulary, with the instruct model's special tokens and template."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from regraft.checkpoints.layouts.model_files import VOCABULARY_FILES
from regraft.core.errors import InputError
from regraft.core.storage import json_bytes
from regraft.graft.vocabulary import Tokenizer

# Base models ship spare tokens, which their instruct models rename.
_SPARE_TOKEN = re.compile(r"[<\[].*(reserved|unused|placeholder|dummy|extra|special|control).*\d.*[>\]]", re.IGNORECASE)
_END_OF_TURN = re.compile(r"<\|?(end_of_turn|endofturn|im_end|eot_id|eom_id|eot|end|turn|END_OF_TURN_TOKEN)\|?>")
_TOKEN_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": False}


@dataclass(frozen=True)
class ChatTokenizer:
    """The files of a graft's tokenizer, and what the rest of the plan needs to know about its tokens."""

    files: dict[str, bytes] = field(default_factory=dict)
    has_template: bool = False
    # The instruct model's special ids, under config.json's keys.
    special_ids: dict[str, int] = field(default_factory=dict)
    end_of_turn_ids: tuple[int, ...] = ()
    special_tokens: dict[int, str] = field(default_factory=dict)
    template_ids: frozenset[int] = frozenset()  # The special tokens that a conversation is built from.
    checkpoint_only_ids: frozenset[int] = frozenset()
    instruct_size: int = 0  # One more than the instruct tokenizer's highest id.


def plan_tokenizer(
    checkpoint: Path, base: Path | None, instruct: Path | None, renamed: dict[str, str]
) -> ChatTokenizer:
    """Returns the graft's tokenizer, given the folders of the three models' tokenizers.

    `renamed` is what `renamed_tokens` returned when a stored residual was extracted.
    """
    ours = Tokenizer(checkpoint)
    if not ours.has_vocabulary and base:
        ours = Tokenizer(base)
    theirs = Tokenizer(instruct) if instruct else None
    if theirs is None or not (theirs.files or theirs.template_files):
        _ = ours.tokens  # A damaged tokenizer is refused, not copied.
        return ChatTokenizer(ours.files | ours.template_files, bool(ours.template_text))
    # The instruct folder has only settings, which are laid over the checkpoint's vocabulary.
    if not theirs.has_vocabulary:
        theirs.settings = {
            key: value for key, value in ours.settings.items() if key != "chat_template"
        } | theirs.settings
        theirs.files = ours.files | theirs.files | {"tokenizer_config.json": json_bytes(theirs.settings)}
    own_ids = _own_ids(ours, theirs, base, renamed)
    files = _merged_files(ours, theirs, own_ids) if own_ids else dict(theirs.files)
    template = theirs.template_text
    if template:
        files |= theirs.template_files
    elif ours.template_files:
        files |= ours.template_files
    elif isinstance(ours.settings.get("chat_template"), str):
        files["chat_template.jinja"] = ours.settings["chat_template"].encode()
    roles = {f"{role}_token_id": theirs.special_id(f"{role}_token") for role in ("bos", "eos", "pad")}
    in_template = {number: entry["content"] for number, entry in theirs.added.items() if entry["content"] in template}
    special = {number: entry["content"] for number, entry in theirs.added.items() if entry.get("special")}
    return ChatTokenizer(
        files=files,
        has_template=bool(template or ours.template_text),
        special_ids={key: number for key, number in roles.items() if number is not None},
        end_of_turn_ids=tuple(number for number, text in in_template.items() if _END_OF_TURN.fullmatch(text)),
        special_tokens=special | in_template,
        template_ids=frozenset(in_template),
        checkpoint_only_ids=frozenset(own_ids),
        instruct_size=max(theirs.tokens, default=-1) + 1,
    )


def renamed_tokens(base: Tokenizer, instruct: Tokenizer) -> dict[str, str]:
    """Returns, by id, the base's text of each token that the instruct model has renamed."""
    shared = (number for number in instruct.added if number in base.tokens)
    return {str(number): base.tokens[number] for number in shared if base.tokens[number] != instruct.tokens[number]}


def _own_ids(ours: Tokenizer, theirs: Tokenizer, base: Path | None, renamed: dict[str, str]) -> set[int]:
    """Returns the token ids that the checkpoint's tokenizer, `ours`, has and the instruct model's, `theirs`, lacks.

    Raises InputError if one id stands for different tokens in the two.
    """
    if ours.has_same_tokens(theirs):
        return set()
    clashes = [number for number, text in ours.tokens.items() if theirs.tokens.get(number, text) != text]
    inherited = renamed | (renamed_tokens(Tokenizer(base), theirs) if clashes and base else {})
    for number in clashes:
        text = ours.tokens[number]
        if not (number in theirs.added and (inherited.get(str(number)) == text or _SPARE_TOKEN.fullmatch(text))):
            advice = " If the instruct model renamed the base's token, add --base B." if base is None else ""
            raise InputError(
                f"{ours.folder}: token {number} is {text!r} here and {theirs.tokens[number]!r} in {theirs.folder}. "
                "One row cannot stand for both. Check that these models belong together; "
                f"to add tokens, start from the instruct model's tokenizer.{advice}"
            )
    known = ours.tokens if theirs.core else ours.added
    return {number for number in known.keys() - theirs.tokens.keys() if theirs.core or number not in ours.core}


def _merged_files(ours: Tokenizer, theirs: Tokenizer, own_ids: set[int]) -> dict[str, bytes]:
    """Returns the instruct model's tokenizer files, with the checkpoint's own tokens added."""
    added = {number: ours.added[number] for number in own_ids & ours.added.keys()} | theirs.added
    added = {number: {"id": number, **_TOKEN_FLAGS, **added[number]} for number in sorted(added)}
    places: dict[str, int] = {}
    for number, entry in added.items():
        if places.setdefault(entry["content"], number) != number:
            raise InputError(
                f"{ours.folder}: {entry['content']!r} is token {places[entry['content']]} in one tokenizer and "
                f"{number} in the other ({theirs.folder}). To add tokens, start from the instruct model's tokenizer."
            )
    core_grew = not own_ids.isdisjoint(ours.core)
    files = dict(theirs.files)
    if core_grew:
        files = {name: content for name, content in files.items() if name not in VOCABULARY_FILES}
        files |= {name: content for name, content in ours.files.items() if name in VOCABULARY_FILES}
    merged = theirs.json("tokenizer.json") or ours.json("tokenizer.json")
    if core_grew and "tokenizer.json" not in ours.files:
        files.pop("tokenizer.json", None)
    elif merged:
        if core_grew:
            merged["model"] = _with_renames(ours.json("tokenizer.json")["model"], added)
        merged["added_tokens"] = list(added.values())
        files["tokenizer.json"] = json.dumps(merged).encode()
    decoder = {str(number): {key: entry[key] for key in ("content", *_TOKEN_FLAGS)} for number, entry in added.items()}
    files["tokenizer_config.json"] = json_bytes(theirs.settings | {"added_tokens_decoder": decoder})
    if "added_tokens.json" in files:
        files["added_tokens.json"] = json_bytes(places)
    return files


def _with_renames(model: dict[str, Any], added: dict[int, dict[str, Any]]) -> dict[str, Any]:
    names = {number: entry["content"] for number, entry in added.items()}
    vocabulary = model["vocab"]
    if isinstance(vocabulary, list):
        return model | {"vocab": [[names.get(number, text), score] for number, (text, score) in enumerate(vocabulary)]}
    return model | {"vocab": {names.get(number, text): number for text, number in vocabulary.items()}}
