"""Finds the models that a graft reads, and checks that each is of the right kind, such as a residual."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from regraft.checkpoints.layouts.model_files import ADAPTER_CONFIG, CONFIG, GRAFT_FOLDER, LOG_FILE
from regraft.checkpoints.layouts.registry import fingerprint, layout_of, open_model
from regraft.checkpoints.weights.index import Weights
from regraft.checkpoints.weights.quantised import widened
from regraft.checkpoints.weights.tensors import Tensor
from regraft.core import hub
from regraft.core.errors import InputError, UsageError
from regraft.core.storage import read_json
from regraft.graft.manifest import MANIFEST, MARKER, InputRecord
from regraft.graft.names import plain_names
from regraft.graft.options import GraftOptions, flag_of, kind_of
from regraft.graft.residual_check import check_residual

# A stored residual keeps the instruct model's config under this name. With a config.json, transformers would take the
# folder for a model.
INSTRUCT_CONFIG = "instruct_config.json"

Name = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    """One input of a graft: its absolute path or hub id, and the local folder that holds it."""

    location: str
    folder: Path

    @classmethod
    def locate(cls, name: Name, *, weights: bool = True) -> Self:
        location = cls.location_of(name)
        return cls(location, hub.locate(location, weights=weights))

    @staticmethod
    def location_of(name: Name) -> str:
        return hub.anchored(name) if isinstance(name, str) else os.path.abspath(Path(name).expanduser())

    def record(self) -> InputRecord:
        """Returns this model's path with a hash of its files' sizes and times, or its hub id with its commit."""
        is_local = os.path.isabs(self.location)
        return InputRecord(self.location, fingerprint(self.folder) if is_local else self.folder.name)

    def weights(self, *, read_once: bool = False) -> Weights:
        return open_model(self.folder, read_once=read_once)

    def adapters_base(self) -> "Source | None":
        """Returns the model that this adapter says it was trained on, or None if this is not just an adapter."""
        if not (self.settings / ADAPTER_CONFIG).is_file() or not self.weights().read_from.startswith("adapter_"):
            return None
        settings = self.json(ADAPTER_CONFIG)
        name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
        if not isinstance(name, str) or not name:
            raise InputError(f"{self.location}: is an adapter that names no base. Graft it with --base and --instruct.")
        return Source.locate(f"{name}@{revision}" if revision else name)

    def parameter_count(self) -> int:
        """Returns the size of the model when it is loaded. For an adapter, that is its base's."""
        return (self.adapters_base() or self).weights().value_count

    def with_weights(self) -> Self:
        """Returns this input at the same commit, with its weights downloaded.

        Beside a stored residual, only the small files of a hub model are downloaded at first.
        """
        return self.locate(self.record().pinned)

    def json(self, name: str) -> dict[str, Any]:
        """Returns one of the input's JSON files, or nothing if it has no such file."""
        return read_json(path) if (path := self.settings / name).is_file() else {}

    @cached_property
    def settings(self) -> Path:
        """The folder that holds the input's config and tokenizer."""
        return layout_of(self.folder).settings_in(self.folder)

    def model_config(self) -> dict[str, Any]:
        """Returns the model's config, or nothing if there is none or config.json does not describe a model."""
        if (derived := layout_of(self.folder).derived_config(self.folder)) is not None:
            return derived
        config = self.json(INSTRUCT_CONFIG) or self.json(CONFIG)
        return {} if "residuals_version" in config else config


@dataclass(frozen=True)
class ResidualSource:
    """Where the residual comes from: a stored residual, or else the base and the instruct model.

    With neither, a checkpoint is only exported.
    """

    residual: Source | None
    base: Source | None
    instruct: Source | None
    plus: dict[str, Source] = field(default_factory=dict)  # The further residuals, by role.

    @staticmethod
    def check_names(residual: Name | None, base: Name | None, instruct: Name | None, options: GraftOptions) -> None:
        """Raises UsageError unless the given residual, base and instruct model suffice for these graft options."""
        if not residual and not (base and instruct):
            raise UsageError("name the residual: either --residual DIR, or both --base B and --instruct I")
        if options.takes_instruct_values and not instruct:
            raise UsageError(
                "a residual does not hold the instruct model's own values. "
                "To copy some of them into the graft, add --instruct I"
            )
        if options.needs_base_values and not base:
            what = "--domain-scale scales the checkpoint" if options.domain_scale != 1 else "--plus-model adds a model"
            raise UsageError(f"{what} minus the base, whose values a residual does not hold. Add --base B")

    @classmethod
    def locate(
        cls,
        residual: Name | None,
        base: Name | None,
        instruct: Name | None,
        options: GraftOptions,
        may_export: bool = False,
        *,
        may_be_direct: bool = False,
    ) -> Self:
        """Finds and checks the models that a graft's residual comes from, given their paths or hub ids.

        A hub model's weights are downloaded only if the graft reads them. One model as both the base and the instruct
        model is refused, unless `may_be_direct` says that the checkpoints were trained from the instruct model.
        """
        if may_export and not (residual or instruct or options.is_blend):
            return cls(None, Source.locate(base, weights=False) if base else None, None)
        cls.check_names(residual, base, instruct, options)
        residual_source = cls(
            Source.locate(residual) if residual else None,
            Source.locate(base, weights=not residual or options.needs_base_values) if base else None,
            Source.locate(instruct, weights=not residual or options.takes_instruct_values) if instruct else None,
            {role: Source.locate(further.location) for role, further in options.plus_by_role.items()},
        )
        if residual_source._is_direct and not may_be_direct:
            raise UsageError(
                f"{base} is both the base and the instruct model, so there is no residual. Name two different models."
            )
        for role, source in residual_source.by_role().items():
            if kind_of(role) == "residual":
                check_residual(source.folder)
        return residual_source

    @classmethod
    def named(cls, names: Mapping[str, str], options: GraftOptions) -> Self:
        """Finds the models that a graft's residual comes from, given a path or hub id for each role, such as `base`."""
        plus = tuple(replace(further, location=names[role]) for role, further in options.plus_by_role.items())
        residual, base, instruct = map(names.get, ("residual", "base", "instruct"))
        return cls.locate(residual, base, instruct, replace(options, plus=plus), may_export=True, may_be_direct=True)

    @property
    def _is_direct(self) -> bool:
        """True if the instruct model is also the base, as when it is trained directly. The residual is then zero."""
        return bool(
            not self.residual and self.base and self.instruct and self.base.folder.samefile(self.instruct.folder)
        )

    @property
    def roles(self) -> tuple[str, ...]:
        """The roles of the inputs whose values make up the residual: `residual`, or `base` and `instruct`."""
        return ("residual",) if self.residual else ("base", "instruct") if self.instruct else ()

    def by_role(self) -> dict[str, Source]:
        roles = {"residual": self.residual, "base": self.base, "instruct": self.instruct}
        return {role: source for role, source in roles.items() if source} | self.plus

    def pinned(self) -> dict[str, str]:
        """Returns, by role, the path of each model that the residual comes from, or its hub id and commit."""
        return {role: record.pinned for role, record in self.records().items()}

    def records(self) -> dict[str, InputRecord]:
        return {role: source.record() for role, source in self.by_role().items()}


def open_tensors(source: Source, role: str, weights: Weights | None = None) -> dict[str, Tensor]:
    """Returns an input model's tensors, without the prefixes that wrappers such as DDP add to their names.

    Raises InputError if the input is of the wrong kind for `role`, such as a graft that is given as a checkpoint.
    """
    folder, flag, role = source.folder, flag_of(role), kind_of(role)
    weights = weights or source.weights()
    # The marker in the weights' metadata survives even a copy that left the manifest behind.
    kind = weights.metadata.get(MARKER) or source.json(MANIFEST).get("kind")
    is_old_scripts_output = kind is None and folder.name == GRAFT_FOLDER and (folder / LOG_FILE).exists()
    if role == "checkpoint" and (kind == "graft" or is_old_scripts_output):
        raise InputError(
            f"{folder}: is already grafted, and a second graft would add the residual twice. "
            "Name the checkpoint that it was made from."
        )
    if role != "residual" and (kind == "residual" or "residuals_version" in source.json(CONFIG)):
        given, fix = (flag, "--plus-residual") if role == "model" else (f"the {role} model", "--residual")
        raise InputError(f"{folder}: is a residual, but was given as {given}. Pass it as {fix}.")
    if role == "residual" and kind == "graft":
        raise InputError(f"{folder}: is a whole grafted model, not a residual. Make one with `regraft extract`.")
    if lora := next((name for name in weights.tensors if ".lora_" in name), None):
        fix = (
            "Make one with `regraft extract`"
            if role == "residual"
            else "As the checkpoint, it needs its adapter_config.json beside it"
        )
        wanted = "a residual" if role == "residual" else "a whole model"
        raise InputError(f"{folder}: is a LoRA adapter (it holds {lora}), not {wanted}. {fix}.")
    quantisation = source.model_config().get("quantization_config")
    return plain_names(widened(weights.tensors, quantisation if isinstance(quantisation, dict) else {}))
