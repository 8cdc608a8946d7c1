"""The texts, prompts and questions that models are scored on. Importing this module does not import torch."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Literal, Self, TypeVar

from regraft.checkpoints.layouts.places import trainers_folder
from regraft.core.errors import InputError, UsageError
from regraft.core.keys import Key, key_of, literal_key
from regraft.core.storage import replace_file
from regraft.data.files import Ledger, files_of
from regraft.data.kept_passages import documents_behind, kept_passages
from regraft.data.library import Library
from regraft.data.passages import Passage, passages_of_source
from regraft.data.questions import Question, read_questions
from regraft.data.records import Record, read_records
from regraft.data.settings import PASSAGES, QUESTIONS, TOKEN_CACHE, DataSettings, DataSource
from regraft.graft.settings import GraftSettings, ModelSettings
from regraft.run.migrate import earlier_default_metric, earlier_measuring_keys
from regraft.run.ranking import Criteria
from regraft.run.run_file import read_run_settings
from regraft.run.scores import MARKING
from regraft.stages.evaluate.exam import Exam, set_exam
from regraft.stages.evaluate.metrics import metrics_for
from regraft.stages.evaluate.settings import EvaluateSettings

QUICK_EXAMPLES = 20
KNOWLEDGE = ("knowledge", "declined", "made_up", "open_book", "open_book_declined", "open_book_made_up")
_QUICK = {"max_tokens": 1024, "max_new_tokens": 32}
_GENERAL_TEXT = Path(__file__).with_name("general.txt")
_RECORDS_CHECKED = 10_000

log = logging.getLogger(__name__)


Half = Literal["selection", "reporting"]
Item = TypeVar("Item")


def half_of(items: Sequence[Item], half: Half | None, run: int = 1) -> list[Item]:
    """Returns one half of the items, or all of them if `half` is None.

    A search chooses on one half and reports on the other. The items are dealt to the two halves `run` at a time.
    """
    return [item for place, item in enumerate(items) if half is None or place // run % 2 == (half == "reporting")]


@dataclass(frozen=True)
class EvalSuite:
    """An evaluation's settings, with the run's data and folders that those settings refer to."""

    settings: EvaluateSettings
    data: DataSettings | None = None  # The run's `data` section, for its validation data and its field names.
    root: Path | None = None
    output_dir: Path | None = None  # Used if there is no `root`: the run whose generated questions are read.
    out: Path | None = None  # Where the caches go, if not into `root`.
    awaits_questions: bool = False  # True if `synthesize` has not written the questions yet.

    @classmethod
    def of(cls, settings: EvaluateSettings, data: DataSettings | None = None, root: Path | None = None) -> Self:
        """Returns the suite for a run. If `data` is left out, it is read from the settings that ROOT stores."""
        if data is None and root and (stored := read_run_settings(root).get("data")):
            data = DataSettings.model_validate(stored)
        limits = {key: min(limit, getattr(settings, key)) for key, limit in _QUICK.items() if settings.quick}
        source = root and trainers_folder(root)
        return cls(settings.model_copy(update=limits), data, source, out=root if source != root else None)

    @property
    def texts(self) -> dict[str, list[DataSource]]:
        """The sources on which each loss is measured, by the metric's name.

        The list for `domain_loss` is empty if the trainer holds out a share of its own data.
        """
        texts = {"general_loss": self.settings.general or [DataSource(path=str(_GENERAL_TEXT))]}
        domain = self.settings.domain or (self.data.validation if self.data else [])
        holds_out = self.data and self.data.validation_fraction and self.root
        return ({"domain_loss": domain} if domain or holds_out else {}) | texts

    @property
    def metrics(self) -> list[str]:
        """The names of all metrics that are measured, except lm-evaluation-harness's tasks."""
        return [metric.name for metric in metrics_for(self)]

    def quick_metrics(self, named: Collection[str | None]) -> list[str]:
        """Returns the metrics that are not slow, and the slow ones that are `named` or that the gate names."""
        needed = {*named, *(self.settings.gate.metrics if self.settings.gate else ())}
        return [metric.name for metric in metrics_for(self) if not metric.is_slow or metric.name in needed]

    @property
    def fields(self) -> DataSettings:
        """The data settings that say how records are read, such as the name of the text field."""
        return self.data or DataSettings(train=self.texts["general_loss"])

    def measuring_key(self) -> Key:
        """Returns a key that changes whenever a model's scores would. Only scores with the same key are comparable."""
        return Key(key_of((self.tests_key(), MARKING)))

    def tests_key(self) -> Key:
        """Returns a key of the tests, without how replies are marked. Stored keys hold it, so it must stay stable."""
        settings = self.settings.model_dump(exclude={"gate", "best_by", "device", "batch_size"}, exclude_defaults=True)
        own = [source for sources in self.texts.values() for source in sources if source.path != str(_GENERAL_TEXT)]
        own += self.documents
        files = [path for source in own for path in files_of(source)]
        files += [self.exam_file] if self.exam_file and (self.settings.questions or self.settings.knowledge) else []
        # Release 0.1 sampled only the start of a long text, so its scores are not comparable.
        if self._has_a_long_text():
            settings["drawn_from"] = "all"
        share = self.data and self.data.validation_fraction and self.data.model_dump(exclude_defaults=True)
        stamps = [(path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        sources = [(source.path, source.split) for source in own]
        # The first release held out other text than today's pipeline does, so its scores on that text do not compare.
        older = [] if self.texts.get("domain_loss") == [] else earlier_measuring_keys(settings, share, sources, stamps)
        return Key(key_of((settings, share or None, sources, stamps)), *older)

    def _has_a_long_text(self) -> bool:
        """True if a scored text may have over a hundred times `max_tokens`: it has as many bytes, or is on the hub."""
        for sources in self.texts.values():
            share = 1 if sources else self.fields.validation_fraction
            files = [files_of(source) for source in sources or self.fields.train[:1]]
            size = share * sum(path.stat().st_size for paths in files for path in paths)
            if not all(files) or size > 100 * self.settings.max_tokens:
                return True
        return False

    def verdict_key(self) -> Key:
        """Returns a key that changes whenever the tests, the quality gate or `best_by` do.

        It leaves out how replies are marked, so an upgrade alone neither scores a finished run again nor holds its
        clean-up. The stage withdraws the earlier verdicts when it next has a graft to score.
        """
        current, *older = self.tests_key().spellings
        gate, best_by = self.settings.gate, self.settings.best_by
        # In stored keys, an unset `best_by` is spelled as the metric that was then the default. So a user's explicit
        # choice of that metric needs another spelling.
        unset = earlier_default_metric([*self.texts, *(KNOWLEDGE if self.settings.knowledge else ())])
        metric = f"best_by {best_by}" if best_by == unset else best_by or unset
        rule = (gate and gate.model_dump(exclude_defaults=True), metric)
        return Key(key_of((current, *rule)), *(literal_key((spelling, *rule)) for spelling in older))

    def searched_metric(self, criteria: Criteria) -> str:
        """Returns the metric by which a search for the best blend or scale ranks its trials.

        If no measured metric shows learning, this is `domain_loss`, which the checks then ask the user to set up.
        """
        return criteria.metric_among(self.metrics) or "domain_loss"

    def records(self, source: DataSource, ledger: Ledger) -> Iterator[Record]:
        return read_records(source, self.fields, ledger, streaming=True)

    def questions(self) -> list[Question]:
        """Returns the user's own questions, from `evaluate.questions`, without those that are marked as not covered."""
        questions = read_questions(Path(self.settings.questions)) if self.settings.questions else []
        return [question for question in questions if question.is_covered]

    @property
    def documents(self) -> list[DataSource]:
        """The documents that `knowledge` asks about."""
        knowledge = self.settings.knowledge
        return (knowledge.documents or (self.data.train if self.data else [])) if knowledge else []

    @property
    def exam_file(self) -> Path | None:
        """The file of the user's questions, or else the file that `synthesize` writes its questions to."""
        if self.settings.questions:
            return Path(self.settings.questions)
        return folder / QUESTIONS if (folder := self.root or self.output_dir) else None

    def exam(self) -> Exam:
        """Returns the questions of `knowledge`. They are cached under ROOT, because indexing a large corpus is slow."""
        knowledge, path = self.settings.knowledge, self.exam_file
        assert knowledge
        if not self.documents:
            raise UsageError("knowledge needs the documents that it asks about. Set evaluate.knowledge.documents.")
        if path is None or not (self.settings.questions or path.exists()):
            raise UsageError("knowledge has no questions. Set evaluate.questions, or run `regraft synthesize CONFIG`.")
        kept = self._kept_passages
        key = key_of((self.measuring_key(), kept and documents_behind(kept)))
        stored = self._cache / f"exam-v2-{key}.json" if self._cache else None
        if stored and stored.exists():
            return Exam.model_validate_json(stored.read_bytes())
        questions = read_questions(path)
        with closing(Library(kept_passages(kept) if kept else self._passages(), knowledge.retrieved)) as library:
            library.calibrate(questions)
            exam = set_exam(questions, library)
        if not exam.items:
            raise InputError(
                f"{path}: has no question for knowledge: {'; '.join(exam.drops)}. Are they about these documents?"
            )
        if stored:
            replace_file(stored, exam.model_dump_json().encode())
        return exam

    @property
    def _kept_passages(self) -> Path | None:
        """The file of the passages that the run was trained on, if the exam is about those. It lacks held-out ones."""
        folder, knowledge = self.root or self.output_dir, self.settings.knowledge
        is_of_the_run = knowledge and not knowledge.documents
        return folder / PASSAGES if is_of_the_run and folder and (folder / PASSAGES).is_file() else None

    def _passages(self) -> Iterator[Passage]:
        for source in self.documents:
            yield from passages_of_source(self.records(source, Ledger()), source)

    @property
    def _cache(self) -> Path | None:
        return folder / TOKEN_CACHE if (folder := self.out or self.root) and folder.is_dir() else None

    def check(self, model: ModelSettings | None = None, graft: GraftSettings | None = None) -> None:
        """Raises for any mistake in the settings or texts that would otherwise show only after the first graft."""
        settings, gate = self.settings, self.settings.gate
        for source in (source for sources in self.texts.values() for source in sources if files_of(source)):
            for record in islice(self.records(source, ledger := Ledger()), _RECORDS_CHECKED):
                if record.content is None:
                    raise InputError(f"{record.place}: {record.problem}.")
            for note in (*(f"{path} is not read: {cause}." for path, cause in ledger.skipped.items()), *ledger.notes):
                log.warning("%s", note)
        if settings.knowledge and not self.awaits_questions and (exam := self.exam()).dropped:
            log.warning("knowledge has %s", exam)
        if settings.tasks and not find_spec("lm_eval"):
            raise UsageError("evaluate.tasks needs lm-evaluation-harness. In a checkout: pip install '.[harness]'")
        known = self.metrics
        named = [settings.best_by, *(gate.metrics if gate else ())]
        if graft and graft.scale == "auto":
            named += [self.searched_metric(Criteria(metric=graft.search.metric)), *graft.search.keeping]
        for name in filter(None, named):
            if name not in known and not (settings.tasks and "/" in name):
                raise unknown_metric(name, known)
        if gate and (gate.min_of_instruct or gate.max_of_instruct) and model and not (model.instruct or model.base):
            raise UsageError(
                "evaluate.gate compares with the instruct model. Set model.instruct or model.base, beside the residual."
            )


def unknown_metric(name: str, known: Sequence[str]) -> UsageError:
    """Returns the error for a setting that names a metric which is not measured."""
    return UsageError(
        f"the metric {name} is not measured here; {', '.join(known)} are. "
        "domain_loss needs evaluate.domain or validation data, and questions needs evaluate.questions."
    )
