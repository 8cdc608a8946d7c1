"""What grafts are to be made from today, and whether one that is there was made so."""

from collections import namedtuple
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from regraft.core.keys import Key, key_of, literal_key
from regraft.graft.manifest import InputRecord, Manifest
from regraft.graft.options import GraftOptions
from regraft.graft.settings import GraftSettings, ModelSettings, search_as_version_1
from regraft.graft.sources import Source

# Version 1 of the marks and scores hashed the reprs of classes with these names and fields.
_VERSION_1: dict[str, Any] = {
    "InputRecord": namedtuple("InputRecord", "location fingerprint"),
    "Rule": namedtuple("Rule", "match keep scale"),
    "GraftOptions": namedtuple(
        "GraftOptions", "scale save_dtype rules allow_partial allow_unrelated rope special_token_rows search"
    ),
}


@dataclass(frozen=True)
class GraftSpec:
    """Today's inputs and settings. An empty fingerprint is unknown, and fits any."""

    inputs: dict[str, InputRecord]
    options: GraftOptions
    suite: str | None = None  # The key of today's evaluation and gate, if grafts are to be scored.
    tuned_suite: str | None = None  # The same, where only the tuned model is to be scored.

    @classmethod
    def offline(cls, model: ModelSettings, graft: GraftSettings, suite: str | None = None) -> Self:
        """Without asking the hub which commit an id stands for."""
        inputs = {}
        plus = {role: each.location for role, each in graft.options().plus_by_role.items()}
        for role, location in (model.model_dump(exclude_none=True) | plus).items():
            is_local = location.startswith("/") and Path(location).is_dir()
            inputs[role] = Source(location, Path(location)).record() if is_local else InputRecord(location, "")
        return cls(inputs, graft.options(), suite)

    def key(self, checkpoint_fingerprint: str) -> Key:
        defaults, wanted = asdict(GraftOptions()), self._with_earlier_search
        options = {name: value for name, value in asdict(wanted).items() if value != defaults[name]}
        rules = tuple(_as_version_1("Rule", rule) for rule in wanted.rules)
        older = (_inputs_as_version_1(self.inputs), _as_version_1("GraftOptions", wanted)._replace(rules=rules))
        spellings = [key_of([inputs_key(self.inputs), options])]
        if not wanted.is_blend:
            spellings.append(literal_key(older))
        return Key(*(f"{checkpoint_fingerprint}-{each}" for each in spellings))

    def difference(self, manifest: Manifest) -> str | None:
        if manifest.kind == "graft" and self.inputs.keys() <= {"base"}:  # An export never replaces a graft.
            return None
        # Allowing unrelated inputs changes no value, so it is no reason to make a graft again.
        made = replace(manifest.options, allow_unrelated=self.options.allow_unrelated)
        made = replace(made, scale=self.options.scale) if self.options.search else made
        if made not in (self.options, self._with_earlier_search):
            return "its graft was made with other settings"
        for role in sorted({*self.inputs, *manifest.inputs} - {"checkpoint"}):
            ours, theirs = self.inputs.get(role), manifest.inputs.get(role)
            if not ours or not theirs or ours not in (theirs, replace(theirs, fingerprint="")):
                return f"its graft was made with another {role}"
        return None

    @property
    def _with_earlier_search(self) -> GraftOptions:
        search = self.options.search
        return replace(self.options, search=search_as_version_1(search)) if search else self.options


def inputs_key(inputs: dict[str, InputRecord]) -> Key:
    current = key_of({role: [record.location, record.fingerprint] for role, record in inputs.items()})
    return Key(current, ascii(_inputs_as_version_1(inputs)))


def _inputs_as_version_1(inputs: dict[str, InputRecord]) -> list[tuple[str, object]]:
    return [(role, _as_version_1("InputRecord", inputs[role])) for role in sorted(inputs)]


def _as_version_1(name: str, value: object) -> Any:
    return _VERSION_1[name](*(getattr(value, field) for field in _VERSION_1[name]._fields))
