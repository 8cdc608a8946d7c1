"""Finds secrets in variables, command lines and addresses, and hides them. The guard uses it, so it imports little."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

MASK = "***"
SECRET_VARIABLES = "REGRAFT_MASKED"  # Names the variables that hold secrets, whatever they are called.
# Shorter values would be found in harmless text. An option's value is more surely a secret than a variable's.
_SHORTEST_VARIABLE, _SHORTEST_ARGUMENT = 8, 6
_SECRET_NAME = re.compile(
    r"(token|secret|password|passwd|passphrase|credentials?|authorization|auth[_-]string|(api|access|private|secret)key"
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

# A header, a query or JSON inside one text: `Authorization: Bearer X`, `?api_key=X` or `{"token": "X"}`.
_NAMED_VALUE = re.compile(
    r"""(?<![\w.-])([\w.-]+)(?=["']?\s*[:=]\s*["']?(?:(?:bearer|basic|token)\s+)?([^\s"'&,;{}]+))""", re.I
)
_SECRET_IN_A_SECTION = ("key", "auth", "bearer", "cookie", "pwd")  # As names of variables, these are often harmless.


def _is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None and not _NAMES_A_FILE.search(name)


def _is_secret(name: str, value: str) -> bool:
    is_harmless = _HARMLESS_OPTION.search(name) or _HARMLESS_VALUE.fullmatch(value)
    return bool(value) and _is_secret_name(name) and not is_harmless


def _secrets_inside(text: str) -> list[str]:
    named = [value for name, value in _NAMED_VALUE.findall(text) if _is_secret(name, value)]
    return named + [found[2] for found in _URL_PASSWORD.finditer(text)]


def secret_keys(settings: object, path: tuple[str, ...] = ()) -> Iterator[str]:
    """The dotted key of each secret in free-form settings, at any depth."""
    if isinstance(settings, Mapping):
        for name, value in settings.items():
            yield from secret_keys(value, (*path, str(name)))
    elif isinstance(settings, list | tuple):
        for value in settings:
            yield from secret_keys(value, path)
    else:
        text = str(settings)
        names = ("secret" if name.lower() in _SECRET_IN_A_SECTION else name for name in path)
        if any(_is_secret(name, text) for name in names) or _secrets_inside(text):
            yield ".".join(path)


def secret_values(words: Sequence[str] = ()) -> list[str]:
    """Those of the environment, and of a command's `words`. The longest come first, since one may hold another."""
    named = os.environ.get(SECRET_VARIABLES, "").split()
    variables = [value for name, value in os.environ.items() if _is_secret_name(name) or name in named]
    passwords = [found[2] for text in os.environ.values() for found in _URL_PASSWORD.finditer(text)]
    arguments = [*passwords, *(value for _, value in _secret_arguments(words))]
    arguments += [value for word in words for value in _secrets_inside(word)]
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
    return [masked(word, [*secrets, *_secrets_inside(word)]) for word in shown]


def _secret_arguments(words: Sequence[str]) -> Iterator[tuple[int, str]]:
    """`--name VALUE`, `--name=VALUE` and `name=VALUE`: each value, and the place of its word."""
    for index, word in enumerate(words):
        name, equals, value = word.partition("=")
        if not equals and word.startswith("-") and index + 1 < len(words) and not words[index + 1].startswith("--"):
            index, value = index + 1, words[index + 1]
        if re.fullmatch(r"[\w.+-]+", name) and _is_secret(name, value):
            yield index, value
