"""Turns a row, in any of the shapes that tools write, into a text or a conversation."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from regraft.core.formatting import few

Turn = dict[str, Any]
_LISTS_OF_TURNS = ("messages", "conversations", "conversation")
# The columns for a question, for its answer, and for any text that adds to the question.
_PAIRS = (
    ("prompt", "completion", None),
    ("instruction", "output", "input"),
    ("instruction", "response", "context"),
    ("prompt", "response", None),
    ("question", "answer", "context"),
)
_BESIDE = ("system", "history", "tools", "functions", "input", "context")
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    "developer": "system",
}
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")


class Fields(NamedTuple):
    """The names of the fields that hold a record's text and its conversation."""

    text: str
    messages: str

    def are_among(self, columns: Collection[str]) -> bool:
        """True if the columns are enough to make a text or a conversation."""
        has_pair = any(asked in columns and answered in columns for asked, answered, _ in _PAIRS)
        return has_pair or any(name in columns for name in (*self, *_LISTS_OF_TURNS))

    @property
    def columns(self) -> set[str]:
        """The names of all columns that any shape of record uses."""
        return {*self, *_LISTS_OF_TURNS, *_BESIDE, *(name for pair in _PAIRS for name in pair[:2])}


class Chat(NamedTuple):
    """A conversation in the form that transformers' chat templates take.

    An assistant's turn with a `weight` of 0 has no loss.
    """

    turns: list[Turn]
    tools: list[Any]

    @property
    def has_reply(self) -> bool:
        """True if an assistant's turn with a loss says something. A blank reply would teach the model silence."""
        scored = (turn for turn in self.turns if turn["role"] == "assistant" and turn.get("weight") != 0)
        return any(turn["content"].strip() or "tool_calls" in turn for turn in scored)


class ShapeError(ValueError):
    """A row has no shape that regraft knows. The message gives the cause and the fix."""


def content_of(row: Any, fields: Fields) -> str | Chat:
    """Returns the text or the conversation that a row holds. Raises ShapeError if it holds neither."""
    if not isinstance(row, dict):
        raise ShapeError(f'is not an object. Write {{"{fields.text}": "…"}}')
    if not row.get(fields.messages) and isinstance(text := row.get(fields.text), str):
        return text
    if column := next((name for name in (fields.messages, *_LISTS_OF_TURNS) if row.get(name)), None):
        return _chat(row, _turns(row[column], column))
    for asked, answered, more in _PAIRS:
        if row.get(asked) is not None and row.get(answered) is not None:
            return _chat(row, _exchange(row, asked, answered, more))
    if fields.text in row:
        raise ShapeError(f"its `{fields.text}` is not text. Mend or remove the record")
    if fields.are_among(row):
        raise ShapeError(f"has no value for {few(name for name in row if not row[name])}. Mend or remove the record")
    raise ShapeError(
        f"has no `{fields.text}`, `{fields.messages}`, or `prompt` and `completion`, only {few(row, 6) or 'nothing'}. "
        "Name the field that holds the text as data.text_field, or the turns as data.messages_field"
    )


def _exchange(row: Mapping[str, Any], asked: str, answered: str, more: str | None) -> list[Turn]:
    """Returns the turns of a row that has a question and an answer.

    Only the answer has a loss, even if the question is itself a conversation.
    """
    if isinstance(row[asked], list):
        question = [turn | {"weight": 0} for turn in _turns(row[asked], asked)]
    else:
        parts = (_scalar(row[name], name) for name in (asked, more) if name and row.get(name) not in (None, ""))
        question = [{"role": "user", "content": "\n\n".join(parts)}]
    earlier = _parsed(row.get("history") or [])
    if not isinstance(earlier, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in earlier):
        raise ShapeError("its `history` is not a list of pairs of a question and its answer")
    history = [
        {"role": role, "content": _scalar(text, "history")}
        for pair in earlier
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    if isinstance(row[answered], list):
        return [*history, *question, *_turns(row[answered], answered)]
    return [*history, *question, {"role": "assistant", "content": _scalar(row[answered], answered)}]


def _chat(row: Mapping[str, Any], turns: list[Turn]) -> Chat:
    if not any(turn["role"] == "assistant" and turn.get("weight") != 0 for turn in turns):
        raise ShapeError("has no assistant turn to learn from")
    if row.get("system") and turns[0]["role"] != "system":
        turns = [{"role": "system", "content": _scalar(row["system"], "system")}, *turns]
    listed = _parsed(row.get("tools") or row.get("functions") or [])
    tools = list(map(_parsed, listed if isinstance(listed, list) else [listed]))
    if not all(isinstance(tool, dict) and isinstance(tool.get("function", tool), dict) for tool in tools):
        raise ShapeError("its `tools` are not a list of JSON schemas")
    return Chat(turns, [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools])


def _turns(given: Any, column: str) -> list[Turn]:
    if not isinstance(listed := _parsed(given), list):
        raise ShapeError(f"its `{column}` is not a list of turns")
    try:
        return [turn for number, entry in enumerate(listed, 1) for turn in _turn(entry, number)]
    except (KeyError, TypeError, AttributeError):
        raise ShapeError(
            f"a turn in its `{column}` has a part or a tool call that is incomplete. Mend the record"
        ) from None


def _turn(given: Any, number: int) -> list[Turn]:
    """Returns one turn in the standard form. Tool results that are parts of the turn become turns before it."""
    # Parquet gives every turn every key, as null where it had none.
    turn = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    role, content = turn.pop("role", turn.pop("from", None)), turn.pop("content", turn.pop("value", None))
    calls = _listed(turn.pop("tool_calls", turn.pop("function_call", [])))
    if not isinstance(role, str) or (content is None and not calls):
        raise ShapeError(f"turn {number} needs a `role` and a `content`, or a `from` and a `value`")
    role = _ROLES.get(role.strip().lower(), role.strip().lower())
    results: list[Turn] = []
    if role in ("function_call", "tool_call"):
        role, content, calls = "assistant", "", _listed(content)
    elif isinstance(content, list) and all(_is_part(item, role) for item in content):
        parts = [part if isinstance(part, dict) else {"type": "text", "text": part} for part in content]
        if odd := {part["type"] for part in parts} - {
            "text",
            "input_text",
            "output_text",
            "thinking",
            "tool_use",
            "tool_result",
        }:
            raise ShapeError(
                f"turn {number} has a part of the type {few(odd)}, and regraft trains on text. Remove that part"
            )
        content = _joined([part["text"] for part in parts if part["type"].endswith("text")])
        if thoughts := [part["thinking"] for part in parts if part["type"] == "thinking"]:
            turn["thinking"] = _joined(thoughts)
        calls += [part | {"arguments": part["input"]} for part in parts if part["type"] == "tool_use"]
        for part in (part for part in parts if part["type"] == "tool_result"):
            results += _turn(
                {"role": "tool", "content": part["content"], "tool_call_id": part.get("tool_use_id")}, number
            )
    elif role == "tool" and not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, default=str)
    turn = {"role": role, "content": _scalar("" if content is None else content, f"turn {number}"), **turn}
    if thought := next((turn[key] for key in _THOUGHTS if turn.get(key)), None):
        turn["reasoning_content"] = _scalar(thought, f"turn {number}")
    if calls:
        turn["tool_calls"] = [_call(call, number) for call in calls]
    return [*results, turn] if turn["content"] or not results else results


def _call(given: Any, number: int) -> Turn:
    function = given.get("function") or given
    arguments = _parsed(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, dict) or not isinstance(function["name"], str):
        raise ShapeError(
            f"turn {number} calls a tool with arguments that are not a JSON object. Mend or remove the record"
        )
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call | {"id": given["id"]} if given.get("id") else call


def _is_part(given: Any, role: str) -> bool:
    """True if an item of a turn's content is a part, such as a text. A tool's result may be a list of anything."""
    if role == "tool":
        return isinstance(given, dict) and given.get("type") == "text"
    return isinstance(given, str) or (isinstance(given, dict) and "type" in given)


def _joined(texts: list[str]) -> str:
    joined = ""
    for text in filter(None, texts):
        joined += text if not joined or joined[-1].isspace() or text[0].isspace() else "\n" + text
    return joined


def _scalar(value: Any, name: str) -> str:
    if not isinstance(value, str | int | float):
        raise ShapeError(f"its `{name}` is not text. Mend or remove the record")
    return str(value)


def _listed(value: Any) -> list[Any]:
    return list(parsed) if isinstance(parsed := _parsed(value), list) else [parsed]


def _parsed(value: Any) -> Any:
    """Returns the value, parsed if it is JSON text. CSV files and many exporters store lists and objects that way."""
    with suppress(ValueError, RecursionError):
        return json.loads(value, strict=False) if isinstance(value, str) else value
    return value
