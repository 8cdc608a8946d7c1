"""Reads the YAML, JSON and TOML files that users type, as they really save them."""

import json
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import yaml

from regraft.core.errors import UsageError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000  # With aliases expanded.

_DIGITS = r"[0-9]+(?:_[0-9]+)*"


class SpelledFloat(float):
    """Remembers how it was typed, since a Megatron run's name holds `2e-3`, not 0.002."""

    def __init__(self, spelling: object) -> None:
        self.spelling = str(spelling)


class _Loader(yaml.SafeLoader):
    """YAML 1.2's plain values: `2e-5` is a float, `no` is a word, `010` is ten, and `1:30` or a date is text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH}")
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_document(self, node: Any) -> Any:
        _check_tree(node, 0, [MAX_VALUES])
        return super().construct_document(node)


def _check_tree(node: yaml.Node, depth: int, values_left: list[int]) -> None:
    values_left[0] -= 1
    if depth > MAX_DEPTH or values_left[0] < 0:
        raise ValueError(f"it is past the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values")
    children = node.value if isinstance(node, yaml.SequenceNode) else []
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen and key.value != "<<":
                raise ValueError(f"line {key.start_mark.line + 1}: `{key.value}` is set twice. Keep one")
            seen.add(key.value if isinstance(key, yaml.ScalarNode) else None)
        children = [child for pair in node.value for child in pair]
    for child in children:
        _check_tree(child, depth + 1, values_left)


for _kind, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": rf"[-+]?{_DIGITS}",
    "float": rf"[-+]?(?:\.[0-9]+|{_DIGITS}(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(rf"(?:{_pattern})\Z"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))
_Loader.add_constructor("tag:yaml.org,2002:float", lambda _, node: SpelledFloat(node.value))
yaml.SafeDumper.add_representer(SpelledFloat, lambda dumper, number: dumper.represent_float(float(number)))


def parse_value(text: str) -> Any:
    """A value typed on the command line. What is not YAML is text."""
    if not text.lstrip().startswith(("[", "{", '"', "'")) and (re.search(r"[:#]\s|\s#|:$", text) or text[:1] in "*&!#"):
        return text or None
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError):
        return text


def read_document(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Check the path.") from None
    if len(raw) > MAX_BYTES:
        raise UsageError(f"{path}: is larger than a config's limit of {MAX_BYTES:,} bytes. Is it the right file?")
    try:
        content = _parse(raw.decode(json.detect_encoding(raw)).rstrip("\x1a\0"), path.suffix.lower())
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: is not UTF-8. Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else "Check its indentation and quotes."
        raise UsageError(f"{path}, line {line}: does not parse: {error.problem}. {fix}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{path}: does not parse: {error}.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path}: holds no settings. It should be a mapping, with lines such as `key: value`.")
    return content


def _parse(text: str, suffix: str) -> Any:
    if text.lstrip().startswith("```"):
        raise ValueError("it starts with a Markdown fence. Remove the lines with ```")
    if suffix == ".toml":
        return tomllib.loads(text)
    if suffix == ".json":
        # People leave comments and trailing commas in JSON. Each is blanked, so that line numbers hold.
        string = r'"(?:[^"\\\n]|\\.)*"'
        text = re.sub(
            rf"({string})|//[^\n]*|/\*[\s\S]*?\*/", lambda found: found[1] or "\n" * found[0].count("\n"), text
        )
        return json.loads(re.sub(rf"({string})|,(?=\s*[}}\]])", r"\1", text), **_JSON_OPTIONS)
    with suppress(ValueError):  # JSON indented with tabs is not YAML.
        return json.loads(text, **_JSON_OPTIONS)
    # A no-break space, pasted from a web page, would silently become part of a key or a value.
    documents = [each for each in yaml.load_all(text.replace("\xa0", " "), _Loader) if each is not None]
    if len(documents) > 1:
        raise ValueError("it holds several YAML documents. Remove the `---` between them")
    return documents[0] if documents else None


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"`{key}` is set twice. Keep one")
        content[key] = value
    return content


_JSON_OPTIONS: dict[str, Any] = {"object_pairs_hook": _each_key_once, "parse_float": SpelledFloat}
