"""Reads the YAML, JSON and TOML files that users write, whatever encoding their editor saved them in."""

import json
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from regraft.core.errors import UsageError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000  # Counted with every alias expanded.


class SpelledFloat(float):
    """A float that remembers how it was typed, because a Megatron run's name holds `2e-3`, not 0.002."""

    def __init__(self, spelling: object) -> None:
        self.spelling = str(spelling)


class _Constructor(SafeConstructor):
    """Turns parsed YAML into Python values, after checking its depth, its number of values and its keys."""

    def construct_document(self, node: Any) -> Any:
        _check_limits_and_keys(node)
        return super().construct_document(node)

    def construct_number(self, node: ScalarNode) -> object:
        """Returns the value of a YAML number that is written in decimal.

        Other spellings, such as `0x1f`, stay text, because they are usually names.
        """
        try:
            return int(node.value) if str(node.tag).endswith("int") else SpelledFloat(node.value)
        except ValueError:
            return node.value


for _tag in ("int", "float"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor.construct_number)
for _tag in ("timestamp", "value"):  # A date, or a lone `=`, stays text.
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor.construct_yaml_str)


def _yaml_reader() -> YAML:
    """Returns a reader of YAML 1.2, in which `2e-5` is a number, `no` is a word and `010` is ten."""
    reader = YAML(typ="safe", pure=True)  # The C parser reads YAML 1.1, and has no limit on depth.
    reader.Constructor = _Constructor
    reader.max_depth = MAX_DEPTH
    reader.composer.warn_double_anchors = False
    return reader


def _check_limits_and_keys(document: Node) -> None:
    """Raises ValueError if a YAML document sets a key twice, or is too deep or too large with aliases expanded.

    ruamel.yaml's own check for repeated keys skips every mapping that has a `<<`.
    """
    waiting, count = [(document, 0)], 0
    while waiting:
        node, depth = waiting.pop()
        count += 1
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise ValueError(f"it is past the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values. Use fewer aliases")
        if isinstance(node, SequenceNode):
            waiting += [(child, depth + 1) for child in node.value]
        elif isinstance(node, MappingNode):
            seen = set()
            for key in (key for key, _ in node.value if isinstance(key, ScalarNode)):
                if key.value in seen:
                    raise ValueError(f"line {key.start_mark.line + 1}: `{key.value}` is set twice. Keep one")
                seen.add(key.value)
            waiting += [(child, depth + 1) for pair in node.value for child in pair]


def parse_value(text: str) -> Any:
    """Returns the value of a setting that was typed on the command line. Text that is not YAML stays text."""
    if not text.lstrip().startswith(("[", "{", '"', "'")) and (re.search(r"[:#]\s|\s#|:$", text) or text[:1] in "*&!#"):
        return text or None
    try:
        return _yaml_reader().load(text)
    except (YAMLError, ValueError):
        return text


def read_document(path: Path) -> dict[str, Any]:
    """Returns the mapping in a YAML, JSON or TOML file. Raises UsageError if the file holds anything else."""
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
    except MaxDepthExceededError:
        raise UsageError(f"{path}: nests deeper than the limit of {MAX_DEPTH} levels. Check its brackets.") from None
    except DuplicateKeyError as error:  # ruamel.yaml's message quotes both values, which may be secrets.
        raise UsageError(f"{path}, line {error.problem_mark.line + 1}: this key is set twice. Keep one.") from None
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else "Check its indentation and quotes."
        raise UsageError(f"{path}, line {line}: does not parse: {error.problem}. {fix}") from None
    except (YAMLError, ValueError, RecursionError) as error:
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
        # People leave comments and trailing commas in JSON. They are removed, and every line keeps its number.
        string = r'"(?:[^"\\\n]|\\.)*"'
        text = re.sub(
            rf"({string})|//[^\n]*|/\*[\s\S]*?\*/", lambda found: found[1] or "\n" * found[0].count("\n"), text
        )
        return json.loads(re.sub(rf"({string})|,(?=\s*[}}\]])", r"\1", text), **_JSON_OPTIONS)
    with suppress(ValueError):  # JSON indented with tabs is not YAML.
        return json.loads(text, **_JSON_OPTIONS)
    # A no-break space, pasted from a web page, would silently become part of a key or a value.
    parsed = _yaml_reader().load_all(text.replace("\xa0", " "))
    documents = [document for document in parsed if document is not None]
    if len(documents) > 1:
        raise ValueError("it holds several YAML documents. Remove the `---` between them")
    return documents[0] if documents else None


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"`{key}` is set twice. Keep one")
        content[key] = value
    return content


_JSON_OPTIONS: dict[str, Any] = {"object_pairs_hook": _refuse_repeated_keys, "parse_float": SpelledFloat}
