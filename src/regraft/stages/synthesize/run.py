"""The stage: questions, then texts that do not ask them, then replay to match. Runs in a child."""

import heapq
import logging
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import lru_cache
from itertools import chain
from typing import Any

from regraft.core import hub
from regraft.core.errors import InputError, explaining_os_errors
from regraft.core.formatting import counted
from regraft.core.storage import json_bytes, read_json, refuse_later_format, replace_file
from regraft.data.edits import REPORT
from regraft.data.files import Ledger
from regraft.data.passages import Passage
from regraft.data.records import read_records
from regraft.data.selection import select
from regraft.data.settings import QUESTIONS, REPLAY, SYNTHETIC, TEXTS, TOKEN_CACHE, DataSource, Written
from regraft.data.tokenizer import encode, load_tokenizer, template_source
from regraft.data.wording import is_question, sentences
from regraft.run.markers import lock_in
from regraft.stages.synthesize.corpus import Corpus
from regraft.stages.synthesize.endpoint import EndpointGenerator
from regraft.stages.synthesize.filters import Ground, asks_one_of
from regraft.stages.synthesize.local import LocalGenerator
from regraft.stages.synthesize.output import FORMAT_VERSION, Report, Tally, write_rows
from regraft.stages.synthesize.plan import Synthesis
from regraft.stages.synthesize.questions import Questions
from regraft.stages.synthesize.replay import samples
from regraft.stages.synthesize.tasks import Asker, Harvest, Task, seed_of
from regraft.stages.synthesize.texts import Texts

TRAINED_ON = "is asked in the training data"
_STRONGER = "Choose a stronger generator, or other prompts"
_SHORTFALL = 0.5

log = logging.getLogger(__name__)


def synthesize(plan: Synthesis, *, dry_run: bool = False) -> Report:
    """A dry run only says how much would be asked."""
    with explaining_os_errors(plan.root):
        _claim(plan)
        with lock_in(plan.root, SYNTHETIC, plan.root / SYNTHETIC):
            writer = _Writer(plan)
            if plan.reads_documents:
                writer.write_about_documents(dry_run)
            if dry_run:
                return writer.report
            if plan.samples_replay:
                writer.write_replay()
            report = writer.report
            stored = plan.root / REPORT
            # A report that would say nothing new is left alone, so that the backup does not send the folder again.
            if report.asked or any(each.is_new for each in report.files.values()) or "files" not in read_json(stored):
                replace_file(stored, json_bytes({"format_version": FORMAT_VERSION} | asdict(report)))
    for warning in report.warnings:
        log.warning("%s", warning)
    return report


def _claim(plan: Synthesis) -> None:
    """Its files are replaced, so the folder must be ours."""
    folder = plan.root / SYNTHETIC
    if (report := plan.root / REPORT).is_file() and (version := read_json(report).get("format_version")):
        refuse_later_format(report, version, FORMAT_VERSION)
    elif folder.is_dir() and any(not each.name.startswith(".") for each in folder.iterdir()):
        raise InputError(f"{folder}: is where generated texts go, and regraft did not write it. Move it.")
    else:
        replace_file(report, json_bytes({"format_version": FORMAT_VERSION}))


class _Writer:
    def __init__(self, plan: Synthesis) -> None:
        assert plan.model.base
        self.plan, self.settings, self.base = plan, plan.settings, plan.model.base
        self.report = Report(plan.generator_name if plan.reads_documents else None)
        self.tokenizer = load_tokenizer(hub.locate(self.base, weights=False), template_source(plan.model.chat_source))
        self.count = lru_cache(1 << 14)(lambda text: len(encode(self.tokenizer, [text])[0]))

    def write_about_documents(self, dry_run: bool) -> None:
        plan, report, endpoint = self.plan, self.report, self.settings.endpoint
        name = str(plan.generator_name)
        asker = Asker(EndpointGenerator(endpoint) if endpoint else self._local(name), plan.root, plan.earlier_runs)
        with tempfile.TemporaryFile("w+", dir=plan.root) as spool:
            corpus = Corpus(plan, self.tokenizer, self.count, spool)
            report.passages, report.source_tokens = corpus.passages, corpus.tokens
            report.budget = round(self.settings.times_of(corpus.tokens) * corpus.tokens)
            examined = heapq.nsmallest(plan.questions, corpus, key=lambda each: seed_of(self.settings.seed, each[1:]))
            most = math.ceil(plan.questions / corpus.passages)
            tests = [Questions(self._ground(each), self.settings, most, name) for each in examined]
            if endpoint or dry_run:
                self._announce(asker, chain(tests, self._texts(corpus, [])))
            if dry_run:
                return
            exam = list(asker.harvests(tests, "writing questions"))
            trained: Iterable[str] = (each.text for each in corpus)
            if self.settings.writes_texts:
                harvests = asker.harvests(self._texts(corpus, exam), "writing texts")
                report.files["texts"] = write_rows(plan, TEXTS, harvests, f"Raise the budget. {_STRONGER}")
                report.warnings += self._shortfalls(report.files["texts"], corpus)
                trained = chain(trained, self._trained_texts())
            if tests:
                fix = f"Give your own as evaluate.questions. {_STRONGER}"
                report.files["questions"] = write_rows(plan, QUESTIONS, _unseen(exam, trained, plan.questions), fix)
        report.asked += asker.asked

    def write_replay(self) -> None:
        plan, replay = self.plan, self.plan.data.replay
        assert replay
        written = Written(texts=DataSource(path=str(plan.root / TEXTS)) if self.settings.writes_texts else None)
        others = select(plan.data, self.tokenizer, plan.root / TOKEN_CACHE, plan.evaluated, written).train
        tokens = min(math.ceil(replay.tokens_beside(sum(others.token_counts))), replay.most_tokens)
        asker = Asker(self._local(self.base), plan.root, plan.earlier_runs)
        tasks = samples(tokens, plan.data.max_length, self.settings.seed, self.count, self.base)
        harvests = asker.harvests(tasks, f"sampling {tokens:,} tokens of replay")
        self.report.files["replay"] = write_rows(plan, REPLAY, harvests, "Name data.replay.corpus")
        self.report.asked += asker.asked

    def _trained_texts(self) -> Iterator[str]:
        """The generated texts as the trainer will read them, with the user's edits."""
        source = DataSource(path=str(self.plan.root / TEXTS))
        records = read_records(source, self.plan.data, self.plan.root / TOKEN_CACHE, Ledger())
        return (record.content for record in records if isinstance(record.content, str))

    def _local(self, name: str) -> LocalGenerator:
        return LocalGenerator(name, self.settings.device, self.settings.batch_size, self.plan.trust_remote_code)

    def _ground(self, passage: Passage) -> Ground:
        return Ground(passage, self.settings.min_overlap, self.count)

    def _texts(self, corpus: Corpus, exam: Sequence[Harvest]) -> Iterator[Texts]:
        times = self.settings.times_of(corpus.tokens)
        asked = {(each.rows[0]["title"], each.rows[0]["passage"]): each.rows for each in exam if each.rows}
        for passage in corpus if times else ():
            questions = [row["question"] for row in asked.get(passage[1:], ())]
            yield Texts(self._ground(passage), self.settings, times, questions)

    def _announce(self, asker: Asker, tasks: Iterable[Task]) -> None:
        requests = least = most = 0
        for task in tasks:
            if missing := task.harvest(page := asker.page_of(task)).missing:
                requests += len(missing)
                least += sum(self.count(turn) for each in missing for turn in each.turns)
                most += sum(self.count(turn) for each in task.attempts() if not page.get(each) for turn in each.turns)
        where = self.settings.endpoint.url if self.settings.endpoint else asker.generator.name
        size = (
            f"about {least:,} tokens in {requests:,} requests will go to {where}; up to {most:,}, if many are dropped"
        )
        log.info("%s", size if requests else f"nothing is left to ask of {where}")

    def _shortfalls(self, texts: Tally, corpus: Corpus) -> Iterator[str]:
        if texts.barren:
            yield f"{texts.barren:,} of {corpus.passages:,} passages got no text. Raise the budget. {_STRONGER}."
        elif texts.tokens < _SHORTFALL * self.report.budget:
            yield f"the texts fill only {texts.tokens / self.report.budget:.0%} of the budget. {_STRONGER}."
        if corpus.too_short:
            yield f"{counted(corpus.too_short, 'passage')} of a few words got no text, but the trainer sees them."


def _unseen(exam: Sequence[Harvest], trained: Iterable[str], most: int) -> Sequence[Harvest]:
    """Without the questions that a training text asks and answers: a FAQ does, or a text about a similar passage."""
    rows: list[dict[str, Any]] = [row for harvest in exam for row in harvest.rows]
    seen = set()
    for text in trained:
        if asked := list(filter(is_question, sentences(text))):
            answered = (row["question"] for row in rows if row["answer"].casefold() in text.casefold())
            seen |= {each for each in answered if any(asks_one_of([each], sentence) for sentence in asked)}
    for harvest in exam:
        unseen = [row for row in harvest.rows if row["question"] not in seen]
        harvest.dropped[TRAINED_ON] += len(harvest.rows) - len(unseen)
        harvest.rows, most = unseen[:most], max(most - len(unseen), 0)
    return exam
