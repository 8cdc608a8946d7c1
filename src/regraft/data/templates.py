"""Renders a conversation with the model's chat template, and finds the assistant's own text in the result.

Templates do not say which text is whose, and many write a turn differently once other turns follow. So the conversation
is rendered a second time, with a mark at the end of each turn that is not the assistant's. A reply starts after such a
mark and the template's generation prompt, and ends with the token that ends a turn.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import product, takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

from regraft.core.keys import key_of
from regraft.data.shapes import Chat, Turn

_MARK = "Zq7Xmark{}Xq7Z"
_MARKS = re.compile(_MARK.format(r"(\d+)"))
_THINK, _END_OF_THOUGHT, _HIDDEN_END = "<think>", "</think>", "Zq7XthoughtXq7Z"
CALLS = "tool calls"


class TemplateError(ValueError):
    """The chat template refuses a conversation."""


class Rendered(NamedTuple):
    """A conversation as the chat template writes it."""

    text: str
    replies: list[tuple[int, int]]  # Where each turn that has a loss starts and ends.
    left_out: set[str]  # The kinds of thing that the conversation has and the template leaves out.


class _Dialect(NamedTuple):
    """One way of passing a tool call to a template. Templates differ in which way they accept."""

    null_content: bool
    arguments_as_text: bool
    short_ids: bool


class Template:
    """A tokenizer's chat template, which can also say where the replies are in what it writes."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = sorted(map(str, tokenizer.added_tokens_decoder.values()), key=len, reverse=True)
        self._added = re.compile(f"({'|'.join(map(re.escape, added)) or '(?!)'})")
        self._dialects = [_Dialect(*choices) for choices in product((False, True), repeat=3)]

    def render(self, chat: Chat) -> Rendered:
        """Renders a conversation, in the first dialect in which the template keeps its tool calls."""
        turns = [self._without_own_marks(turn) for turn in chat.turns]
        found, errors = None, []
        for dialect in self._dialects if any("tool_calls" in turn for turn in turns) else self._dialects[:1]:
            try:
                found = self._located(Chat(_in_dialect(turns, dialect), chat.tools))
            except TemplateError as error:
                errors.append(error)
                continue
            if CALLS not in found.left_out:
                return self._with_last_thought(Chat(_in_dialect(turns, dialect), chat.tools), found)
        if found is None:
            raise errors[0]
        return found

    def _located(self, chat: Chat) -> Rendered:
        turns, text = chat.turns, self._text(chat)
        marked = chat._replace(turns=[_marked(turn, number) for number, turn in enumerate(turns)])
        first, *rest = _MARKS.split(self._text(marked))
        ends, position = {}, len(first)
        # The marks change the text if the template looks at how a turn ends. The replies are then searched for.
        if first + "".join(rest[1::2]) == text:
            for number, between in zip(rest[::2], rest[1::2], strict=True):
                ends[int(number)], position = position, position + len(between)
        present = {*map(int, rest[::2])}
        others = (turn for number, turn in enumerate(turns) if turn["role"] != "assistant" and number not in present)
        left_out = {f"{turn['role']} turns" for turn in others if turn["content"].strip()}
        replies, cursor = [], 0
        for number, turn in enumerate(turns):
            if turn["role"] != "assistant":
                cursor = max(cursor, ends.get(number, 0)) if turn["role"] != "system" else cursor
                continue
            start = self._start(text, marked, number, ends.get(number - 1), cursor)
            limit = min((end for end in ends.values() if end > start), default=len(text))
            cursor = self._end(text[:limit], marked, number, start)
            left_out.update(_missing(turn, text[start:cursor]))
            replies += [(start, cursor)] if turn.get("weight") != 0 else []
        if chat.tools and self._text(chat._replace(tools=[])) == text:
            left_out.add("the list of tools")
        return Rendered(text, replies, left_out)

    def _start(self, text: str, marked: Chat, number: int, after: int | None, cursor: int) -> int:
        """Returns where a reply starts.

        That is after the generation prompt, because the model never has to write the prompt's text, such as an opening
        `<think>`.
        """
        role = marked.turns[number - 1]["role"] if number else "assistant"
        if role == "user":
            prompt = self._after_user
        elif role == "assistant" or after is None:
            prompt = self._generation_prompt
        else:
            prompt = _MARKS.split(self._text(marked._replace(turns=marked.turns[:number]), prompt=True))[-1]
        header, think, rest = prompt.partition(_THINK)
        if after is not None and after >= cursor:
            start = after + len(_common_start(header, text[after : after + len(header)]))
        elif (found := text.find(header, cursor)) >= 0:
            start = found + len(header)
        else:
            start = cursor
        forced = think + rest
        return start + len(forced) if text.startswith(forced, start) else start

    def _end(self, text: str, marked: Chat, number: int, start: int) -> int:
        """Returns where a reply ends, including the token that ends its turn."""
        turn = marked.turns[number]
        if number == len(marked.turns) - 1:
            return max(len(text.rstrip()), start)
        if "tool_calls" in turn:  # A call may end with a token of its own, or with none.
            with suppress(TemplateError):
                as_last = _MARKS.split(self._text(marked._replace(turns=marked.turns[: number + 1])))[-1].rstrip()
                unthinking, name = as_last.rpartition(_END_OF_THOUGHT)[2], turn["tool_calls"][0]["function"]["name"]
                calls = "".join(unthinking.partition(name)[1:])
                if calls and (found := text.find(calls, start)) >= 0:
                    return found + len(calls)
        answer = _answer(turn)
        said = found + len(answer) if (found := text.find(answer, start)) >= 0 else start
        closed = text.find(self._end_of_turn, said)
        return closed + len(self._end_of_turn) if closed >= 0 else said

    def _with_last_thought(self, chat: Chat, found: Rendered) -> Rendered:
        """Puts the last reply's thought back, if the template has dropped it.

        DeepSeek-R1's template is made for serving, and drops even the thought that the model is to write next.
        """
        *earlier, last = chat.turns
        thought, start = _thought(last), found.replies[-1][0]
        is_dropped = thought and thought not in found.text[start:] and _THINK not in found.text[start:]
        if not is_dropped or "tool_calls" in last or _END_OF_THOUGHT not in str(self._tokenizer.chat_template):
            return found
        hidden = {"role": last["role"], "content": f"{_THINK}\n{thought}\n{_HIDDEN_END}\n\n{_answer(last)}"}
        text, replies, left_out = self._located(Chat([*earlier, hidden], chat.tools))
        text = text.replace(_HIDDEN_END, _END_OF_THOUGHT)
        return Rendered(text, [*replies[:-1], (replies[-1][0], len(text.rstrip()))], left_out)

    def _without_own_marks(self, turn: Turn) -> Turn:
        """Removes the start and end tokens from a turn's text.

        Data that was made for another trainer often has them, and the template would add them again.
        """
        content = turn["content"].removeprefix(self._tokenizer.bos_token or "")
        for end in filter(None, (self._tokenizer.eos_token, self._end_of_turn)):
            content = content.rstrip().removesuffix(end) if content.rstrip().endswith(end) else content
        return turn | {"content": content}

    @cached_property
    def _after_user(self) -> str:
        return _MARKS.split(self._text(_probe("user"), prompt=True))[-1]

    @cached_property
    def _generation_prompt(self) -> str:
        return self._after_user.removeprefix(
            _common_start(self._after_user, _MARKS.split(self._text(_probe("user")))[-1])
        )

    @cached_property
    def _end_of_turn(self) -> str:
        """The text that ends an assistant's turn.

        That is what follows a reply whether or not another turn comes next, or else the special token that starts the
        next turn.
        """
        last, between = (
            [part for part in self._added.split(_MARKS.split(self._text(_probe(*roles)))[4]) if part]
            for roles in (("user", "assistant"), ("user", "assistant", "user"))
        )
        if len(last) == 1 and not self._added.fullmatch(last[0]):
            return _common_start(last[0], "".join(between)).strip()
        shared = (ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], zip(last, between, strict=False)))
        following = next((part for part in between if part.strip()), "")
        return "".join(shared).strip() or (following if self._added.fullmatch(following) else "")

    def _text(self, chat: Chat, *, prompt: bool = False) -> str:
        try:
            options = {"tools": chat.tools or None, "tokenize": False, "add_generation_prompt": prompt}
            return str(self._tokenizer.apply_chat_template(chat.turns, **options))
        except Exception as error:  # A template can raise anything, and does for roles that it does not know.
            raise TemplateError(f"the chat template refuses this conversation ({error})") from None


def _common_start(first: str, second: str) -> str:
    return commonprefix([first, second])  # noqa: RUF071  These are not paths.


def _probe(*roles: str) -> Chat:
    return Chat([{"role": role, "content": _MARK.format(number)} for number, role in enumerate(roles)], [])


def _marked(turn: Turn, number: int) -> Turn:
    if turn["role"] == "assistant":
        return turn
    text = turn["content"].rstrip()
    return turn | {"content": text + _MARK.format(number) + turn["content"][len(text) :]}


def _thought(turn: Turn) -> str:
    inline = (turn["content"] or "").rpartition(_END_OF_THOUGHT)[0].rpartition(_THINK)[2]
    return str(turn.get("reasoning_content") or inline).strip()


def _answer(turn: Turn) -> str:
    return str((turn["content"] or "").rpartition(_END_OF_THOUGHT)[2].strip())


def _missing(turn: Turn, reply: str) -> Iterator[str]:
    """Yields each kind of thing that an assistant's turn has and its rendered `reply` lacks."""
    calls = [call["function"]["name"] for call in turn.get("tool_calls", ())]
    if not all(name in reply for name in calls):
        yield CALLS
    if _thought(turn) not in reply:
        yield "thoughts"
    if _answer(turn).removeprefix(_THINK).strip() not in reply:
        yield "the text beside tool calls" if calls else "replies"


def _in_dialect(turns: list[Turn], dialect: _Dialect) -> list[Turn]:
    """Returns the turns with their tool calls in a dialect.

    Mistral's templates need an id of nine characters on each call and on its result.
    """
    spoken, unanswered = [], list[str]()
    for number, turn in enumerate(map(dict, turns)):
        if calls := [call | {"function": dict(call["function"])} for call in turn.get("tool_calls", ())]:
            turn |= {
                "tool_calls": calls,
                "content": None if dialect.null_content and not turn["content"] else turn["content"],
            }
        for place, call in enumerate(calls):
            if dialect.arguments_as_text:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            if dialect.short_ids:
                call["id"] = key_of(call.get("id", [number, place]))[:9]
                unanswered.append(call["id"])
        if dialect.short_ids and turn["role"] == "tool":
            in_turn = unanswered.pop(0) if unanswered else key_of(number)[:9]
            turn["tool_call_id"] = key_of(turn["tool_call_id"])[:9] if "tool_call_id" in turn else in_turn
        spoken.append(turn)
    return spoken
