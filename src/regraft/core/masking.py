"""Finds secrets, such as API keys, in environment variables, command lines, settings and URLs, and hides them.

The guard process in `process/guard.py`, which watches each child process, imports this module. So this module uses only
the standard library.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

MASK = "***"
SECRET_VARIABLES = "REGRAFT_MASKED"  # This variable lists further variables that hold secrets, whatever their names.
# Shorter secrets are not masked in free text, because they would also match harmless words. The limit is lower for an
# option's value, which is more surely a secret than a variable's.
_SHORTEST_VARIABLE, _SHORTEST_ARGUMENT = 8, 6

# The words that mark a name as a secret's, from the surest to the least sure. Each list includes the one before it.
_SURE_WORDS = r"token|secret|password|api[_-]?key"
_LIKELY_WORDS = (
    rf"{_SURE_WORDS}|passwd|passphrase|credentials?|authorization|auth[_-]string|(access|private|secret)key"
    r"|(?<![a-z])pass|[_.-](key|pwd)"
)
_POSSIBLE_WORDS = rf"{_LIKELY_WORDS}|pass|key|auth|credential"
# These mark a secret when they are the whole name of a setting. As names of variables they are often harmless.
_SECRET_SETTING_NAMES = ("key", "auth", "bearer", "cookie", "pwd")
_SURELY_SECRET_OPTION = re.compile(rf"--([\w-]*[_-])?({_SURE_WORDS})")
_SECRET_NAME = re.compile(rf"({_LIKELY_WORDS})(?![a-z])", re.I)

# Names and values that only look like a secret's.
_TOKENIZER_ROLES = "pad|eos|bos|unk|sep|cls|mask"
_NAMES_A_FILE = re.compile(r"[_-](path|file|dir)$", re.I)
_HARMLESS_OPTION = re.compile(
    rf"(?<![a-z])(({_TOKENIZER_ROLES}|image|start|end|stop)[_-]token|token[_-](budget|dispatcher)"
    r"|(text|input|output|label|json|column|field|metric|prompt|response|content|messages?|sort|cache)[_-]key)",
    re.I,
)
_HARMLESS_VALUE = re.compile(r"true|false|none|[\d.]{1,7}|\{\w+\}", re.I)

_URL_PASSWORD = re.compile(r"(://[^\s:/@]{0,200}:)([^\s/]{1,500})(?=@)")
# A password before the host, even one that holds a slash, or any query.
_URL_CREDENTIALS = re.compile(r"://[^/]*:[^/]*@|://[^/:]*:[^@]*[^\d/@][^@]*@|\?")
# A header, a query or JSON inside one text: `Authorization: Bearer X`, `?api_key=X` or `{"token": "X"}`.
_NAMED_VALUE = re.compile(
    r"""(?<![\w.-])([\w.-]+)(?=["']?\s*[:=]\s*["']?(?:(?:bearer|basic|token)\s+)?([^\s"'&,;{}]+))""", re.I
)


def is_surely_a_secret_option(option: str) -> bool:
    """True for an option such as `--token` or `--api-key`, which a stored command line must not have at all.

    Options that are less sure, such as `--wandb_key`, are allowed, and their values are masked.
    """
    is_tokenizers = re.match(rf"--({_TOKENIZER_ROLES})[_-]token", option) is not None
    return _SURELY_SECRET_OPTION.fullmatch(option) is not None and not is_tokenizers


def may_name_a_secret(name: str) -> bool:
    """True if any part of an environment variable's name suggests that the variable holds a secret.

    This test has many false alarms, so use it only where leaving out a harmless variable costs nothing.
    """
    return re.search(_POSSIBLE_WORDS, name, re.I) is not None


def may_hold_credentials(url: str) -> bool:
    """True if a URL has a password or a query string. A query counts because signed URLs keep their key there."""
    return _URL_CREDENTIALS.search(url) is not None


def _is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None and not _NAMES_A_FILE.search(name)


def _is_secret(name: str, value: str) -> bool:
    is_harmless = _HARMLESS_OPTION.search(name) or _HARMLESS_VALUE.fullmatch(value)
    return bool(value) and _is_secret_name(name) and not is_harmless


def _secrets_inside(text: str) -> list[str]:
    """Returns the secrets inside one text: the values that follow a secret's name, and the passwords of addresses."""
    named = [value for name, value in _NAMED_VALUE.findall(text) if _is_secret(name, value)]
    return named + [found[2] for found in _URL_PASSWORD.finditer(text)]


def secret_keys(settings: object, path: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields the dotted name, such as `wandb.api_key`, of each setting that seems to hold a secret.

    `settings` is any nesting of mappings and lists, such as a DeepSpeed config. `path` has the keys that lead to it.
    """
    if isinstance(settings, Mapping):
        for name, value in settings.items():
            yield from secret_keys(value, (*path, str(name)))
    elif isinstance(settings, list | tuple):
        for value in settings:
            yield from secret_keys(value, path)
    else:
        text = str(settings)
        names = ("secret" if name.lower() in _SECRET_SETTING_NAMES else name for name in path)
        if any(_is_secret(name, text) for name in names) or _secrets_inside(text):
            yield ".".join(path)


def secret_values(words: Sequence[str] = ()) -> list[str]:
    """Returns the secrets, such as API keys, in the environment variables and in a command's arguments, `words`.

    The longest come first, because one secret may contain another.
    """
    named = os.environ.get(SECRET_VARIABLES, "").split()
    variables = [value for name, value in os.environ.items() if _is_secret_name(name) or name in named]
    passwords = [found[2] for text in os.environ.values() for found in _URL_PASSWORD.finditer(text)]
    arguments = [*passwords, *(value for _, value in _secret_arguments(words))]
    arguments += [value for word in words for value in _secrets_inside(word)]
    values = {secret for secret in variables if len(secret) >= _SHORTEST_VARIABLE}
    return sorted(values | {secret for secret in arguments if len(secret) >= _SHORTEST_ARGUMENT}, key=len, reverse=True)


def masked(text: str, secrets: Iterable[str] | None = None) -> str:
    """Returns `text` with every secret replaced by `***`. The secrets default to those in the environment."""
    for secret in secret_values() if secrets is None else secrets:
        text = text.replace(secret, MASK)
    return _URL_PASSWORD.sub(rf"\1{MASK}", text)


def masked_words(words: Sequence[str]) -> list[str]:
    """Returns a command's words with every secret replaced by `***`."""
    shown = list(words)
    for index, value in _secret_arguments(words):
        shown[index] = shown[index].removesuffix(value) + MASK
    secrets = secret_values()
    return [masked(word, [*secrets, *_secrets_inside(word)]) for word in shown]


def _secret_arguments(words: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yields the index and the value of each secret given as `--name VALUE`, `--name=VALUE` or `name=VALUE`."""
    for index, word in enumerate(words):
        name, equals, value = word.partition("=")
        if not equals and word.startswith("-") and index + 1 < len(words) and not words[index + 1].startswith("--"):
            index, value = index + 1, words[index + 1]
        if re.fullmatch(r"[\w.+-]+", name) and _is_secret(name, value):
            yield index, value
