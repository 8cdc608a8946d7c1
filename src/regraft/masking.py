"""Finds secrets in variables, command lines and addresses, and hides them. The guard uses it, so it imports little."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence

MASK = "***"
SECRET_VARIABLES = "REGRAFT_MASKED"  # Names the variables that hold secrets, whatever they are called.
# Shorter values would be found in harmless text. An option's value is more surely a secret than a variable's.
_SHORTEST_VARIABLE, _SHORTEST_ARGUMENT = 8, 6
_SECRET_NAME = re.compile(
    r"(token|secret|password|passwd|passphrase|credentials?|auth[_-]string|(api|access|private|secret)key"
    r"|(?<![a-z])pass|[_.-](key|pwd))(?![a-z])",
    re.I,
)
_NAMES_A_FILE = re.compile(r"[_-](path|file|dir)$", re.I)
_HARMLESS_OPTION = re.compile(
    r"(?<![a-z])((pad|eos|bos|unk|sep|cls|mask|image|start|end|stop)[_-]token|token[_-](budget|dispatcher)"
    r"|(text|input|output|label|json|column|field|metric|prompt|response|content|messages?|sort|cache)[_-]key)",
    re.I,
)
_HARMLESS_VALUE = re.compile(r"true|false|none|[\d.]{1,7}|\{\w+\}", re.I)
_URL_PASSWORD = re.compile(r"(://[^\s:/@]{0,200}:)([^\s/]{1,500})(?=@)")


def _is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None and not _NAMES_A_FILE.search(name)


def secret_values(words: Sequence[str] = ()) -> list[str]:
    """Those of the environment, and of a command's `words`. The longest come first, since one may hold another."""
    named = os.environ.get(SECRET_VARIABLES, "").split()
    variables = [value for name, value in os.environ.items() if _is_secret_name(name) or name in named]
    passwords = [found[2] for text in (*os.environ.values(), *words) for found in _URL_PASSWORD.finditer(text)]
    arguments = [*passwords, *(value for _, value in _secret_arguments(words))]
    values = {each for each in variables if len(each) >= _SHORTEST_VARIABLE}
    return sorted(values | {each for each in arguments if len(each) >= _SHORTEST_ARGUMENT}, key=len, reverse=True)


def masked(text: str, secrets: Iterable[str] | None = None) -> str:
    for secret in secret_values() if secrets is None else secrets:
        text = text.replace(secret, MASK)
    return _URL_PASSWORD.sub(rf"\1{MASK}", text)


def masked_words(words: Sequence[str]) -> list[str]:
    shown = list(words)
    for index, value in _secret_arguments(words):
        shown[index] = shown[index].removesuffix(value) + MASK
    secrets = secret_values()
    return [masked(word, secrets) for word in shown]


def _secret_arguments(words: Sequence[str]) -> Iterator[tuple[int, str]]:
    """`--name VALUE`, `--name=VALUE` and `name=VALUE`: each value, and the place of its word."""
    for index, word in enumerate(words):
        name, equals, value = word.partition("=")
        if not equals and word.startswith("-") and index + 1 < len(words) and not words[index + 1].startswith("--"):
            index, value = index + 1, words[index + 1]
        is_harmless = _HARMLESS_OPTION.search(name) or _HARMLESS_VALUE.fullmatch(value)
        if value and re.fullmatch(r"[\w.+-]+", name) and _is_secret_name(name) and not is_harmless:
            yield index, value
