"""Takes from a generator's reply what a chat model puts around a text, and tells a refusal from a text."""

import re

from regraft.data.wording import is_question
from regraft.inference.chat import END_OF_THINKING, Reply

_AGREEING = r"(?:sure|certainly|of course|absolutely|okay|ok)(?:, [^.!:\n]{0,40})?[!.,]\s*"
_ANNOUNCING = r"(?:here(?:['’]s| is| are| you go)|below is|the following is)\b"
_LABEL = r"\W*(?:rewritten(?: text| version)?|rewrite|paraphrase[d]?(?: text| version)?|in other words)\W*:\**\s*"
_OPENING = re.compile(
    rf"(?:{_AGREEING})?(?:{_ANNOUNCING}[^:\n]{{0,150}}:\**\s*|{_ANNOUNCING}[^\n]{{0,150}}\n\s*)?(?:{_LABEL})?",
    re.IGNORECASE,
)
_CLOSING = re.compile(
    r"(?<=[.!?\n`])\s*(?:let me know|i hope (?:this|that)|hope this helps|would you like me|feel free to ask)[^\n]*\Z",
    re.IGNORECASE,
)
_BULLET = re.compile(r"^\s*(?:\d{1,3}[.)]|[-*•])\s+")
_FENCED = re.compile(r"```(?:text|plaintext|txt|markdown|md)?\n(.*?)\n?```", re.DOTALL)
_REFUSING = re.compile(
    r"\b(?:i(?:['’]m| am) (?:sorry|unable|not able)|i apologi[sz]e|as an ai\b|as a language model"
    r"|i (?:cannot|can['’]t|can not|won['’]t|will not) (?:help|assist|comply|provide|rewrite|rephrase|do|fulfil|verify"
    r"|confirm|answer|write|generate|say))",
    re.IGNORECASE,
)


def cleaned(reply: Reply, prompt: str, passage: str) -> Reply:
    """Returns the reply without its reasoning, an opening such as "Sure! Here is…", a closing offer, or a fence.

    Words that the passage itself has are left, since they may be the text.
    """
    text = reply.text.rpartition(END_OF_THINKING)[2].strip().removeprefix(prompt).strip()
    if (opening := _OPENING.match(text)) and opening[0].strip() not in passage:
        text = text[opening.end() :]
    if (closing := _CLOSING.search(text)) and closing[0].strip() not in passage:
        text = text[: closing.start()].strip()
    if (fenced := _FENCED.fullmatch(text)) and "```" not in passage + fenced[1]:
        text = fenced[1].strip()
    return reply._replace(text=text)


def items_of(reply: Reply) -> list[str]:
    """Returns the items of a reply that is a list, without their numbers, and without a last one that was cut off.

    An item is a line, or a question together with the line that answers it.
    """
    lines, items = reply.text.split("\n"), list[str]()
    for line in filter(None, (_BULLET.sub("", line).strip() for line in (lines if reply.is_whole else lines[:-1]))):
        if items and is_question(items[-1]) and "?" not in line:
            items[-1] += f" {line}"
        else:
            items.append(line)
    return items


def is_refusal(text: str, passage: str) -> bool:
    """True if the text declines the request, in words that are not the passage's own."""
    return any(found.casefold() not in passage.casefold() for found in _REFUSING.findall(text))


def echoes(text: str, instructions: list[str]) -> bool:
    """True if the text repeats a sentence of the prompt's own."""
    return any(sentence.casefold() in text.casefold() for sentence in instructions)
