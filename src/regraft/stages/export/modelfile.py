"""Writes Ollama's Modelfile.

Ollama does not run a GGUF's chat template. Without a TEMPLATE line, it takes a similar one of its own.
"""

import json
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

from regraft.core.storage import read_json
from regraft.data.tokenizer import document_marks, load_tokenizer

_SYSTEM, _FIRST, _REPLY, _SECOND = "Sxxq", "Uxxq", "Axxq", "Vxxq"
_ROLES = {_SYSTEM: "system", _FIRST: "user", _REPLY: "assistant", _SECOND: "user"}
_GO = (
    "{{ if .System }}<before_system>{{ .System }}<after_system>{{ else }}<opening>{{ end }}"
    '{{ range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
    "{{ if eq (len (slice $.Messages $i)) 1 }}<closing>{{ else }}<after_user>{{ end }}"
    '{{ else if eq .Role "assistant" }}{{ .Content }}<after_reply>{{ end }}{{ end }}'
)

log = logging.getLogger(__name__)


class _Joints(NamedTuple):
    """The texts that a chat template puts around the turns."""

    opening: str  # The start of a chat with no system prompt. It holds the template's default one.
    before_system: str
    after_system: str
    after_user: str
    after_reply: str
    closing: str

    def around(self, turns: list[str]) -> str:
        start = self.before_system + _SYSTEM + self.after_system if _SYSTEM in turns else self.opening
        earlier = _FIRST + self.after_user + _REPLY + self.after_reply if _REPLY in turns else ""
        return start + earlier + turns[-1] + self.closing

    def in_go(self) -> str:
        def literal(joint: re.Match[str]) -> str:
            return "{{ " + json.dumps(getattr(self, joint[1]), ensure_ascii=False) + " }}"

        return re.sub(r"<(\w+)>", literal, _GO)


def modelfile_settings(folder: Path) -> str:
    """Returns the text of a model's Ollama Modelfile, without the FROM line that names the GGUF file."""
    tokenizer, lines = load_tokenizer(folder, None), []
    if joints := _joints(tokenizer):
        lines.append(f'TEMPLATE """{joints.in_go()}"""')
    else:
        cause = (
            "its chat template does more than join the turns" if tokenizer.chat_template else "it has no chat template"
        )
        log.warning("%s: %s, so the Modelfile has no TEMPLATE. Check what Ollama picks, or write one", folder, cause)
    ends = read_json(path).get("eos_token_id") if (path := folder / "generation_config.json").is_file() else None
    ids = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
    stops = filter(None, tokenizer.convert_ids_to_tokens(sorted(ids)))
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    return "".join(f"{line}\n" for line in lines)


def _joints(tokenizer: Any) -> _Joints | None:
    """Finds the texts that the tokenizer's chat template puts around the turns, by rendering sample chats.

    Returns None if the template does more than join the turns.
    """

    def rendered(turns: list[str]) -> str:
        messages = [{"role": _ROLES[turn], "content": turn} for turn in turns]
        text: str = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return text.removeprefix(tokenizer.bos_token) if document_marks(tokenizer)[0] else text  # Ollama adds it.

    trials = [[_FIRST], [_SYSTEM, _FIRST], [_FIRST, _REPLY, _SECOND], [*_ROLES]]
    try:
        texts = list(map(rendered, trials))
        joints = _Joints(texts[0].partition(_FIRST)[0], *re.split("|".join(_ROLES), texts[-1]))
    except Exception:  # A template can raise anything, and some do for a system prompt.
        return None
    return joints if texts == list(map(joints.around, trials)) else None
