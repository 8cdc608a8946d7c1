"""What grafts are to be made from today, and whether an existing graft was made from that."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from regraft.core.keys import Key, key_of
from regraft.graft.manifest import InputRecord, Manifest
from regraft.graft.options import GraftOptions
from regraft.graft.settings import GraftSettings, ModelSettings, search_as_version_1
from regraft.graft.sources import Source
from regraft.run import migrate


@dataclass(frozen=True)
class GraftSpec:
    """The inputs and settings that grafts must have today.

    An input with an empty fingerprint is unknown, and matches any fingerprint.
    """

    inputs: dict[str, InputRecord]
    options: GraftOptions
    suite: str | None = None  # The key of today's evaluation and gate, if grafts are to be scored.
    tuned_suite: str | None = None  # That key for the tuned model, which may be the only one that is scored.

    @classmethod
    def offline(cls, model: ModelSettings, graft: GraftSettings, suite: str | None = None) -> Self:
        """Returns the wanted inputs and settings without using the network. A hub model's commit is left unknown."""
        inputs = {}
        plus = {role: further.location for role, further in graft.options().plus_by_role.items()}
        for role, location in (model.model_dump(exclude_none=True) | plus).items():
            is_local = location.startswith("/") and Path(location).is_dir()
            inputs[role] = Source(location, Path(location)).record() if is_local else InputRecord(location, "")
        return cls(inputs, graft.options(), suite)

    def key(self, checkpoint_fingerprint: str) -> Key:
        """Returns a key that covers the checkpoint, every input and every option."""
        defaults, wanted = asdict(GraftOptions()), self._with_earlier_search
        options = {name: value for name, value in asdict(wanted).items() if value != defaults[name]}
        spellings = [key_of([inputs_key(self.inputs), options])]
        if not wanted.is_blend:
            spellings.append(migrate.earlier_graft_key(self.inputs, wanted))
        return Key(*(f"{checkpoint_fingerprint}-{spelling}" for spelling in spellings))

    def difference(self, manifest: Manifest) -> str | None:
        """Returns how the graft of this manifest differs from what is wanted today, or None if it does not."""
        if manifest.kind == "graft" and self.inputs.keys() <= {"base"}:  # With no residual, a graft is never replaced.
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
    return Key(current, migrate.earlier_inputs_key(inputs))
