"""Reads a tokenizer's files as plain data, to learn which token each id stands for."""

import json
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from regraft.checkpoints.layouts.model_files import TEMPLATE_FILES, TEMPLATE_FOLDER, TOKENIZER_FILES
from regraft.core.errors import InputError
from regraft.core.storage import parse_json, read_small_file

_MERGES = re.compile(rb',\s*"merges"\s*:\s*\[')


class Tokenizer:
    """The tokenizer files in one folder. They are parsed only when their tokens are needed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = _read(folder, TOKENIZER_FILES)
        extra_templates = sorted(f"{TEMPLATE_FOLDER}/{path.name}" for path in folder.glob(f"{TEMPLATE_FOLDER}/*.jinja"))
        self.template_files = _read(folder, (*TEMPLATE_FILES, *extra_templates))
        self.settings = self.json("tokenizer_config.json")

    @property
    def has_vocabulary(self) -> bool:
        return bool(self.files.keys() - {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"})

    @property
    def template_text(self) -> str:
        """The text of all chat templates, joined. It is empty if there is no template."""
        files = b"".join(self.template_files.values()).decode(errors="replace")
        return files + str(self.settings.get("chat_template") or "")

    def has_same_tokens(self, other: "Tokenizer") -> bool:
        """True if both tokenizers have identical vocabulary files, so that their tokens need not be compared."""
        names = ("tokenizer.json", "vocab.json", "added_tokens.json")
        same_files = all(self.files.get(name) == other.files.get(name) for name in names)
        return same_files and self.settings.get("added_tokens_decoder") == other.settings.get("added_tokens_decoder")

    def json(self, name: str) -> dict[str, Any]:
        return parse_json(self.files[name], self.folder / name) if name in self.files else {}

    @cached_property
    def added(self) -> dict[int, dict[str, Any]]:
        """The added tokens by id, each with its `content` and flags."""
        try:
            added = {int(number): {"content": text} for text, number in self.json("added_tokens.json").items()}
            added |= {int(number): entry for number, entry in self.settings.get("added_tokens_decoder", {}).items()}
            added |= {entry["id"]: entry for entry in self._without_merges.get("added_tokens", [])}
            return {number: {**entry, "content": entry["content"], "id": number} for number, entry in added.items()}
        except (AttributeError, KeyError, TypeError, ValueError):
            raise self._malformed() from None

    @cached_property
    def core(self) -> dict[int, str]:
        """The trained vocabulary by id, without added tokens. It is empty if only a SentencePiece file holds it."""
        try:
            vocabulary = self._without_merges.get("model", {}).get("vocab") or self.json("vocab.json")
            if isinstance(vocabulary, list):
                return {number: entry[0] for number, entry in enumerate(vocabulary)}
            return dict(zip(vocabulary.values(), vocabulary, strict=True))
        except (AttributeError, LookupError, TypeError):
            raise self._malformed() from None

    @cached_property
    def tokens(self) -> dict[int, str]:
        return self.core | {number: entry["content"] for number, entry in self.added.items()}

    def special_id(self, role: str) -> int | None:
        """Returns the id of the token with a role such as `eos_token`, or None."""
        token = self.settings.get(role) or self.json("special_tokens_map.json").get(role)
        text = token.get("content") if isinstance(token, dict) else token
        if text is None:
            return None
        return next((number for number, candidate in self.tokens.items() if candidate == text), None)

    @cached_property
    def _without_merges(self) -> dict[str, Any]:
        """The parsed content of tokenizer.json, without its list of BPE merges where that list can be cut off.

        The merges come last in the file, and parsing them can take hundreds of MB of memory.
        """
        raw = self.files.get("tokenizer.json", b"{}")
        if (merges := _MERGES.search(raw)) and re.search(rb"\]\s*\}\s*\}\s*$", raw[-64:]):
            with suppress(ValueError, KeyError, TypeError):
                content: dict[str, Any] = json.loads(raw[: merges.start()] + b"}}")
                if "vocab" in content["model"] and "added_tokens" in content:
                    return content
        return self.json("tokenizer.json")

    def _malformed(self) -> InputError:
        return InputError(f"{self.folder}: its tokenizer files are malformed. Save the tokenizer again.")


def _read(folder: Path, names: tuple[str, ...]) -> dict[str, bytes]:
    return {name: read_small_file(folder / name) for name in names if (folder / name).is_file()}
