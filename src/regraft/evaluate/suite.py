"""What models are scored on. Imports nothing heavy."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar

from regraft.data.files import Ledger, files_of
from regraft.data.records import Record, read_records
from regraft.data.settings import TOKEN_CACHE, DataSettings, DataSource
from regraft.data.streams import NOT_UNICODE, first_bad_character, json_rows
from regraft.errors import InputError, UsageError
from regraft.evaluate.settings import EvaluateSettings
from regraft.graft.settings import GraftSettings, ModelSettings
from regraft.keys import Key, key_of, literal_key
from regraft.rundir.run_file import read_run_settings

QUICK_EXAMPLES = 20
_QUICK = {"max_tokens": 1024, "max_new_tokens": 32}
_GENERAL_TEXT = Path(__file__).with_name("general.txt")
_RECORDS_CHECKED = 10_000

log = logging.getLogger(__name__)


Half = Literal["selection", "reporting"]
Item = TypeVar("Item")


def half_of(items: Sequence[Item], half: Half | None, run: int = 1) -> list[Item]:
    """The two halves take turns, with `run` items each time."""
    return [each for place, each in enumerate(items) if half is None or place // run % 2 == (half == "reporting")]


class Question(NamedTuple):
    text: str
    answers: list[str]


@dataclass(frozen=True)
class EvalSuite:
    settings: EvaluateSettings
    data: DataSettings | None = None  # The run's, for its validation data and its field names.
    root: Path | None = None

    @classmethod
    def of(cls, settings: EvaluateSettings, data: DataSettings | None = None, root: Path | None = None) -> Self:
        if data is None and root and (stored := read_run_settings(root).get("data")):
            data = DataSettings.model_validate(stored)
        limits = {key: min(limit, getattr(settings, key)) for key, limit in _QUICK.items() if settings.quick}
        return cls(settings.model_copy(update=limits), data, root)

    @property
    def texts(self) -> dict[str, list[DataSource]]:
        """By metric. The domain's is empty where the trainer holds out a share of its own data."""
        texts = {"general_loss": self.settings.general or [DataSource(path=str(_GENERAL_TEXT))]}
        domain = self.settings.domain or (self.data.validation if self.data else [])
        holds_out = self.data and self.data.validation_fraction and self.root
        return ({"domain_loss": domain} if domain or holds_out else {}) | texts

    @property
    def metrics(self) -> list[str]:
        """But for the harness's."""
        return [*self.texts, "instructions", "stops", *(["questions"] if self.questions() else [])]

    @property
    def fields(self) -> DataSettings:
        return self.data or DataSettings(train=self.texts["general_loss"])

    @property
    def ranked_by(self) -> str:
        return self.settings.best_by or ("domain_loss" if "domain_loss" in self.texts else "instructions")

    def measuring_key(self) -> Key:
        """Changes when scores would."""
        settings = self.settings.model_dump(exclude={"gate", "best_by", "device", "batch_size"}, exclude_defaults=True)
        own = [source for sources in self.texts.values() for source in sources if source.path != str(_GENERAL_TEXT)]
        files = [path for source in own for path in files_of(source)]
        files += [Path(self.settings.questions)] if self.settings.questions else []
        share = self.data and self.data.validation_fraction and self.data.model_dump(exclude_defaults=True)
        stamps = [(each.stat().st_size, each.stat().st_mtime_ns) for each in files]
        sources = [(each.path, each.split) for each in own]
        # Version 1 told a `validation_fraction` of 0 from one of 0.0.
        older = (literal_key((settings, each, sources, stamps)) for each in ((0, 0.0) if share == 0 else (share,)))
        return Key(key_of((settings, share or None, sources, stamps)), *older)

    def verdict_key(self) -> Key:
        current, *older = self.measuring_key().spellings
        rule = (self.settings.gate and self.settings.gate.model_dump(exclude_defaults=True), self.ranked_by)
        return Key(key_of((current, *rule)), *(literal_key((each, *rule)) for each in older))

    def records(self, source: DataSource, ledger: Ledger) -> Iterator[Record]:
        cache = self.root / TOKEN_CACHE if self.root and self.root.is_dir() else None
        return read_records(source, self.fields, cache, ledger, streaming=True)

    def questions(self) -> list[Question]:
        if self.settings.questions is None:
            return []
        path, questions = Path(self.settings.questions), []
        if not path.is_file():
            raise InputError(f"{path}: no such file. Correct evaluate.questions.")
        for place, row in json_rows(path):
            questions.append(_question(place, row))
        if not questions:
            raise InputError(f"{path}: holds no question. Is it the right file?")
        return questions

    def check(self, model: ModelSettings | None = None, graft: GraftSettings | None = None) -> None:
        """Raises now what would otherwise show only after the first graft."""
        settings, gate = self.settings, self.settings.gate
        for source in (source for sources in self.texts.values() for source in sources if files_of(source)):
            for record in islice(self.records(source, ledger := Ledger()), _RECORDS_CHECKED):
                if record.content is None:
                    raise InputError(f"{record.place}: {record.problem}.")
            for note in (*(f"{path} is not read: {cause}." for path, cause in ledger.skipped.items()), *ledger.notes):
                log.warning("%s", note)
        if settings.tasks and not find_spec("lm_eval"):
            raise UsageError("evaluate.tasks needs lm-evaluation-harness. In a checkout: pip install '.[harness]'")
        known = self.metrics
        named = [self.ranked_by, *(name for limits in (gate.model_dump().values() if gate else ()) for name in limits)]
        named += [graft.search.metric, *graft.search.keeping] if graft and graft.scale == "auto" else []
        for name in named:
            if name not in known and not (settings.tasks and "/" in name):
                raise unknown_metric(name, known)
        if gate and (gate.min_of_instruct or gate.max_of_instruct) and model and not (model.instruct or model.base):
            raise UsageError(
                "evaluate.gate compares with the instruct model. Name it, or its base, beside the residual."
            )


def unknown_metric(name: str, known: Sequence[str]) -> UsageError:
    return UsageError(
        f"the metric {name} is not measured here; {', '.join(known)} are. "
        "domain_loss needs evaluate.domain or validation data, and questions needs evaluate.questions."
    )


def _question(place: str, row: Any) -> Question:
    if isinstance(row, ValueError):
        raise InputError(f"{place}: {row}.")
    fields = row if isinstance(row, dict) else {}
    answer = fields.get("answer", fields.get("answers"))
    parts = [fields.get("question"), *(answer if isinstance(answer, list) and answer else [answer])]
    texts = [str(part).replace("\xa0", " ").strip() if isinstance(part, str | int | float) else "" for part in parts]
    if not all(texts):
        raise InputError(f'{place}: needs a question and its answer. Write {{"question": "…", "answer": "…"}}.')
    if first_bad_character("".join(texts)) is not None:
        raise InputError(f"{place}: {NOT_UNICODE}.")
    return Question(texts[0], texts[1:])
