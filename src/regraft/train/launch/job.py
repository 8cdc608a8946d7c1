"""Defines `Job`, the settings of a training run, and `Batch`, which can change each time the trainer starts."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from regraft.core.config_files import parse_value, read_document
from regraft.core.errors import UsageError
from regraft.core.masking import secret_keys
from regraft.data.settings import REPLAY, TEXTS, DataSettings, DataSource, Written
from regraft.graft.settings import ModelSettings
from regraft.train.launch.settings import TrainSettings

_TRAINERS_MICRO_BATCH = 8
_COUNTS = ("stage", "size", "steps", "per_gpu")
_NO_SECRETS = {"experiment_key", "layer_token_lr_schedule"}  # Settings of DeepSpeed whose names only look secret.


class SynthesisSettings(Protocol):
    """What training needs to know of a config's `synthesize` section."""

    @property
    def writes_texts(self) -> bool:
        """True if texts are generated to be trained on."""

    def times_of(self, source_tokens: int) -> float:
        """Returns how many tokens of text to generate, as a multiple of the source documents' `source_tokens`."""

    def what_decides_the_texts(self) -> dict[str, Any]:
        """Returns the settings that change which texts are generated."""

    def model_dump(self, *, mode: str, exclude_defaults: bool) -> dict[str, Any]:
        """Returns the `synthesize` settings as a dict, for regraft-attempts.json when the trainer starts."""


class Batch(NamedTuple):
    """One process's micro-batch and accumulation steps, and whether gradient checkpointing is on."""

    micro: int
    accumulation: int
    checkpointing: bool

    @property
    def sequences(self) -> int:
        """How many sequences one process trains on in a step."""
        return self.micro * self.accumulation

    def resized(self, sequences: int) -> "Batch":
        """Returns a batch with that many sequences a step, and the largest micro-batch that is at most this one's."""
        micro = next(size for size in range(self.micro, 0, -1) if sequences % size == 0)
        return Batch(micro, sequences // micro, self.checkpointing)

    def halved(self) -> "Batch | None":
        """Returns the same global batch with at most half the micro-batch, or None if the micro-batch is already 1."""
        micro = next((size for size in range(self.micro // 2, 0, -1) if self.micro % size == 0), None)
        return Batch(micro, self.accumulation * self.micro // micro, self.checkpointing) if micro else None

    def __str__(self) -> str:
        checkpointing = "on" if self.checkpointing else "off"
        return f"micro-batch {self.micro}, accumulation {self.accumulation}, gradient checkpointing {checkpointing}"


@dataclass(frozen=True)
class Job:
    """The settings of one training run, and the folder that it trains in."""

    root: Path
    model: ModelSettings
    data: DataSettings | None
    train: TrainSettings
    evaluated: tuple[DataSource, ...] = ()  # The evaluation's own files, which the training data must not repeat.
    synthesize: SynthesisSettings | None = None

    @property
    def written(self) -> Written:
        """The files in which the stage `synthesize` puts the texts that are trained on."""
        texts, replay = (DataSource(path=str(self.root / name)) for name in (TEXTS, REPLAY))
        return Written(
            texts=texts if self.synthesize and self.synthesize.writes_texts else None,
            replay=replay if self.data and self.data.replay and not self.data.replay.corpus else None,
        )

    @property
    def later_settings(self) -> dict[str, Any]:
        """The settings added since regraft 0.1 that change what is trained, such as `train.freeze`, by name.

        Unset ones are left out, so that a run without them keeps the hashes that regraft 0.1 stored for it.
        """
        texts = self.synthesize.what_decides_the_texts() if self.synthesize and self.synthesize.writes_texts else None
        named = {
            "train.freeze": self.train.freeze or None,
            "train.lora": self.train.lora and self.train.lora.in_force(),
            "train.start_from": self.train.start_from,
            "synthesize": texts,
        }
        return {name: value for name, value in named.items() if value is not None}

    @property
    def base(self) -> str:
        assert self.model.base
        return self.model.base

    @cached_property
    def script_settings(self) -> dict[str, Any]:
        """The config of the user's script. It is empty if the file cannot be parsed, which preflight reports."""
        with suppress(UsageError):
            return read_document(Path(self.train.script_config)) if self.train.script_config else {}
        return {}

    @cached_property
    def accelerate(self) -> dict[str, Any]:
        return _without_secrets(self.train.accelerate_config) if self.train.accelerate_config else {}

    @cached_property
    def deepspeed(self) -> dict[str, Any]:
        return _with_numbers(_without_secrets(self.train.deepspeed_config)) if self.train.deepspeed_config else {}

    def argument(self, name: str, default: Any = None) -> Any:
        """Returns a setting of TrainingArguments, from `train.args` or else from the script's own config."""
        nested = [section for section in self.script_settings.values() if isinstance(section, dict)]
        found = (section.get(name) for section in (self.train.args, self.script_settings, *nested))
        return next((value for value in found if value is not None), default)

    def script_option(self, name: str) -> str | None:
        """Returns the last value that `train.script_args` gives as `--name VALUE`, `--name=VALUE` or `name=VALUE`."""
        words = [part for word in self.train.script_args for part in word.split("=", 1)]
        values = [value for option, value in pairwise(words) if option.lstrip("-").replace("-", "_") == name]
        return values[-1] if values else None

    def number(self, name: str, default: float = 0) -> float:
        """Returns a setting of TrainingArguments as a number, or `default` if it is missing or is not a number."""
        try:
            return float(self.argument(name, default))
        except (TypeError, ValueError):  # Preflight names the setting.
            return default

    def switch(self, name: str) -> bool:
        """True if a setting of TrainingArguments is turned on."""
        return str(self.argument(name)).lower() in ("true", "yes", "on", "1")

    @property
    def trackers(self) -> set[str]:
        named = self.argument("report_to", [])
        return set(map(str, named if isinstance(named, list) else [named]))

    @cached_property
    def batch(self) -> Batch:
        """The batch that TrainingArguments, or the user's DeepSpeed config, asks for."""
        micro = self._fixed_by_deepspeed("train_micro_batch_size_per_gpu") or _TRAINERS_MICRO_BATCH
        accumulation = self._fixed_by_deepspeed("gradient_accumulation_steps") or 1
        return Batch(
            max(int(self.number("per_device_train_batch_size", micro)), 1),
            max(int(self.number("gradient_accumulation_steps", accumulation)), 1),
            self.switch("gradient_checkpointing") or self.switch("activation_checkpointing"),
        )

    @property
    def why_batch_is_fixed(self) -> str | None:
        """The reason why regraft is not allowed to change the trainer's micro-batch, or None if it is allowed to."""
        keys = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        if any(map(self._fixed_by_deepspeed, keys)):
            return f'{self.train.deepspeed_config} fixes the batch; set its batch sizes to "auto"'
        return None

    def _fixed_by_deepspeed(self, key: str) -> int | None:
        value = self.deepspeed.get(key)
        return value if isinstance(value, int) else None


def _without_secrets(path: str) -> dict[str, Any]:
    """Returns the content of the user's DeepSpeed or accelerate config. Raises UsageError if it holds a secret.

    Masking the secret in regraft's copy would not be enough: Trainer pickles the DeepSpeed config into every
    checkpoint.
    """
    settings = read_document(Path(path))
    if key := next((key for key in secret_keys(settings) if _NO_SECRETS.isdisjoint(key.split("."))), None):
        raise UsageError(
            f"{path}: `{key}` looks like a secret, and this file's settings are shown and stored with the run in "
            "clear. Remove it, and set the variable that its library reads, such as COMET_API_KEY."
        )
    return settings


def _with_numbers(section: dict[str, Any]) -> dict[str, Any]:
    """Returns a DeepSpeed config with its numbers in the right types.

    DeepSpeed takes neither `"1.0"` for a number nor `2.0` for a count.
    """

    def mended(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _with_numbers(value)
        if isinstance(value, str) and not key.endswith(("name", "path")):
            value = number if isinstance(number := parse_value(value), int | float) else value
        return int(value) if isinstance(value, float) and value.is_integer() and key.endswith(_COUNTS) else value

    return {key: mended(key, value) for key, value in section.items()}
