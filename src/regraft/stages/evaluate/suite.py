"""What models are scored on. Imports nothing heavy."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import Literal, Self, TypeVar

from regraft.checkpoints.layouts.places import trainers_folder
from regraft.core.errors import InputError, UsageError
from regraft.core.keys import Key, key_of, literal_key
from regraft.core.storage import replace_file
from regraft.data.files import Ledger, files_of
from regraft.data.passages import documents_in, passages_in
from regraft.data.records import Record, read_records
from regraft.data.settings import QUESTIONS, TOKEN_CACHE, DataSettings, DataSource
from regraft.graft.settings import GraftSettings, ModelSettings
from regraft.run.migrate import earlier_default_metric
from regraft.run.ranking import Criteria
from regraft.run.run_file import read_run_settings
from regraft.stages.evaluate.exam import Exam, set_exam
from regraft.stages.evaluate.questions import Question, read_questions
from regraft.stages.evaluate.settings import EvaluateSettings

QUICK_EXAMPLES = 20
KNOWLEDGE = ("knowledge", "made_up")
_QUICK = {"max_tokens": 1024, "max_new_tokens": 32}
_GENERAL_TEXT = Path(__file__).with_name("general.txt")
_RECORDS_CHECKED = 10_000

log = logging.getLogger(__name__)


Half = Literal["selection", "reporting"]
Item = TypeVar("Item")


def half_of(items: Sequence[Item], half: Half | None, run: int = 1) -> list[Item]:
    """The two halves take turns, with `run` items each time."""
    return [each for place, each in enumerate(items) if half is None or place // run % 2 == (half == "reporting")]


@dataclass(frozen=True)
class EvalSuite:
    settings: EvaluateSettings
    data: DataSettings | None = None  # The run's, for its validation data and its field names.
    root: Path | None = None
    output_dir: Path | None = None  # With no `root`: a run of which only the generated questions are read.
    out: Path | None = None  # Where the caches go, if not into `root`.
    awaits_questions: bool = False  # The run is yet to write them.

    @classmethod
    def of(cls, settings: EvaluateSettings, data: DataSettings | None = None, root: Path | None = None) -> Self:
        if data is None and root and (stored := read_run_settings(root).get("data")):
            data = DataSettings.model_validate(stored)
        limits = {key: min(limit, getattr(settings, key)) for key, limit in _QUICK.items() if settings.quick}
        source = root and trainers_folder(root)
        return cls(settings.model_copy(update=limits), data, source, out=root if source != root else None)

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
        asked = ["questions"] * bool(self.questions()) + [*KNOWLEDGE] * bool(self.settings.knowledge)
        return [*self.texts, "instructions", "stops", *asked]

    @property
    def fields(self) -> DataSettings:
        return self.data or DataSettings(train=self.texts["general_loss"])

    def measuring_key(self) -> Key:
        """Changes when scores would."""
        settings = self.settings.model_dump(exclude={"gate", "best_by", "device", "batch_size"}, exclude_defaults=True)
        own = [source for sources in self.texts.values() for source in sources if source.path != str(_GENERAL_TEXT)]
        own += self.documents
        files = [path for source in own for path in files_of(source)]
        files += [self.exam_file] if self.exam_file and (self.settings.questions or self.settings.knowledge) else []
        if self._has_a_long_text():  # Release 0.1 drew only from its start, so those scores do not compare.
            settings["drawn_from"] = "all"
        share = self.data and self.data.validation_fraction and self.data.model_dump(exclude_defaults=True)
        stamps = [(each.stat().st_size, each.stat().st_mtime_ns) for each in files]
        sources = [(each.path, each.split) for each in own]
        # Version 1 told a `validation_fraction` of 0 from one of 0.0.
        older = (literal_key((settings, each, sources, stamps)) for each in ((0, 0.0) if share == 0 else (share,)))
        return Key(key_of((settings, share or None, sources, stamps)), *older)

    def _has_a_long_text(self) -> bool:
        """True if a scored text may have over a hundred times `max_tokens`: it has as many bytes, or is on the hub."""
        for sources in self.texts.values():
            share = 1 if sources else self.fields.validation_fraction
            files = [files_of(each) for each in sources or self.fields.train[:1]]
            size = share * sum(path.stat().st_size for each in files for path in each)
            if not all(files) or size > 100 * self.settings.max_tokens:
                return True
        return False

    def verdict_key(self) -> Key:
        current, *older = self.measuring_key().spellings
        gate, best_by = self.settings.gate, self.settings.best_by
        # Stored keys spell "no best_by" as the metric that was then the default, so choosing that one is spelled apart.
        unset = earlier_default_metric([*self.texts, *(KNOWLEDGE if self.settings.knowledge else ())])
        metric = f"best_by {best_by}" if best_by == unset else best_by or unset
        rule = (gate and gate.model_dump(exclude_defaults=True), metric)
        return Key(key_of((current, *rule)), *(literal_key((each, *rule)) for each in older))

    def searched_metric(self, criteria: Criteria) -> str:
        """Returns the metric that a search goes by. If none shows learning, the user is asked for this one."""
        return criteria.metric_among(self.metrics) or "domain_loss"

    def records(self, source: DataSource, ledger: Ledger) -> Iterator[Record]:
        return read_records(source, self.fields, self._cache, ledger, streaming=True)

    def questions(self) -> list[Question]:
        return read_questions(Path(self.settings.questions)) if self.settings.questions else []

    @property
    def documents(self) -> list[DataSource]:
        """Those of `knowledge`."""
        knowledge = self.settings.knowledge
        return (knowledge.documents or (self.data.train if self.data else [])) if knowledge else []

    @property
    def exam_file(self) -> Path | None:
        """The user's questions, or else where the generator's go."""
        if self.settings.questions:
            return Path(self.settings.questions)
        return folder / QUESTIONS if (folder := self.root or self.output_dir) else None

    def exam(self) -> Exam:
        """Indexing a large corpus takes long, so ROOT keeps the result."""
        knowledge, path = self.settings.knowledge, self.exam_file
        assert knowledge
        if not self.documents:
            raise UsageError("knowledge needs the documents that it asks about. Set evaluate.knowledge.documents.")
        if path is None or not (self.settings.questions or path.exists()):
            raise UsageError("knowledge has no questions. Set evaluate.questions, or run `regraft synthesize CONFIG`.")
        stored = self._cache / f"exam-v1-{self.measuring_key()}.json" if self._cache else None
        if stored and stored.exists():
            return Exam.model_validate_json(stored.read_bytes())
        documents = (each for source in self.documents for each in documents_in(self.records(source, Ledger())))
        exam = set_exam(read_questions(path), chain.from_iterable(map(passages_in, documents)), knowledge.retrieved)
        if not exam.items:
            raise InputError(
                f"{path}: has no question for knowledge: {'; '.join(exam.drops)}. Are they about these documents?"
            )
        if stored:
            replace_file(stored, exam.model_dump_json().encode())
        return exam

    @property
    def _cache(self) -> Path | None:
        return folder / TOKEN_CACHE if (folder := self.out or self.root) and folder.is_dir() else None

    def check(self, model: ModelSettings | None = None, graft: GraftSettings | None = None) -> None:
        """Raises now what would otherwise show only after the first graft."""
        settings, gate = self.settings, self.settings.gate
        for source in (source for sources in self.texts.values() for source in sources if files_of(source)):
            for record in islice(self.records(source, ledger := Ledger()), _RECORDS_CHECKED):
                if record.content is None:
                    raise InputError(f"{record.place}: {record.problem}.")
            for note in (*(f"{path} is not read: {cause}." for path, cause in ledger.skipped.items()), *ledger.notes):
                log.warning("%s", note)
        if settings.knowledge and not self.awaits_questions:
            exam = self.exam()
            log.log(logging.WARNING if exam.dropped else logging.INFO, "knowledge has %s", exam)
        if settings.tasks and not find_spec("lm_eval"):
            raise UsageError("evaluate.tasks needs lm-evaluation-harness. In a checkout: pip install '.[harness]'")
        known = self.metrics
        named = [
            settings.best_by,
            *(name for limits in (gate.model_dump().values() if gate else ()) for name in limits),
        ]
        if graft and graft.scale == "auto":
            named += [self.searched_metric(Criteria(metric=graft.search.metric)), *graft.search.keeping]
        for name in filter(None, named):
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
