"""Does the stage's work, in a child process.

It writes the test questions, then texts that do not ask those questions, and then replay in proportion.
"""

import heapq
import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Any, TypeVar

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.core import hub
from regraft.core.errors import InputError, explaining_os_errors
from regraft.core.formatting import counted
from regraft.core.storage import json_bytes, read_json, refuse_later_format, replace_file
from regraft.data.edits import REPORT
from regraft.data.files import Ledger
from regraft.data.library import PASSAGES_SHOWN
from regraft.data.passages import Passage
from regraft.data.questions import NOT_COVERED
from regraft.data.records import read_records
from regraft.data.retrieval import Index
from regraft.data.selection import select
from regraft.data.settings import QUESTIONS, REPLAY, SYNTHETIC, TEXTS, TOKEN_CACHE, DataSource, Written
from regraft.data.tokenizer import encode, load_tokenizer, template_source
from regraft.data.trained_passages import held_out_passages
from regraft.data.wording import is_question, sentences, states
from regraft.run.locks import lock_in
from regraft.stages.synthesize.corpus import Corpus, documents_key
from regraft.stages.synthesize.filters import Grounding, asks_one_of
from regraft.stages.synthesize.generators import LocalGenerator, ServedGenerator
from regraft.stages.synthesize.output import FORMAT_VERSION, Report, Tally, mixed, write_rows
from regraft.stages.synthesize.plan import ENOUGH_REPLAY, Synthesis
from regraft.stages.synthesize.questions import Questions
from regraft.stages.synthesize.replay import samples
from regraft.stages.synthesize.standing import standing_report
from regraft.stages.synthesize.tasks import (
    TRY_ANOTHER_GENERATOR,
    Asker,
    Output,
    Task,
    UselessRepliesError,
    advice_for,
    seed_of,
)
from regraft.stages.synthesize.texts import Texts

TRAINED_ON = "is asked in the training data"
_OWN_QUESTIONS = f"Give your own as evaluate.questions. {TRY_ANOTHER_GENERATOR}"
_QUESTION_MARK = re.compile("[?\uff1f\u061f]")
_SHORTFALL = 0.5
_HELD_OUT_ASKED = 8  # How many held-out passages get questions.
_PASSAGES_COUNTED = 40  # The requests of more passages than this are counted in a sample.

Result = TypeVar("Result")

log = logging.getLogger(__name__)


def synthesize(plan: Synthesis, *, dry_run: bool = False) -> Report:
    """Writes the files under ROOT/synthetic, and returns the report. A dry run only says how much would be asked."""
    with explaining_os_errors(plan.root):
        _claim(plan)
        with lock_in(plan.root, SYNTHETIC, plan.root / SYNTHETIC):
            writer = _Writer(plan)
            if plan.reads_documents:
                with ExitStack() as children:  # The processes that write the texts free the GPUs before the replay.
                    writer.write_about_documents(dry_run, children)
            if dry_run:
                return writer.report
            if plan.samples_replay:
                with ExitStack() as children:
                    writer.write_replay(children)
            report = writer.report
            stored = plan.root / REPORT
            # A report that would say nothing new is left alone, so that the backup does not send the folder again.
            is_news = report.asked or any(tally.is_new for tally in report.files.values())
            is_current = (before := read_json(stored)).get("format_version") == FORMAT_VERSION and "files" in before
            if (is_news or not is_current) and not writer.is_standing:
                replace_file(stored, json_bytes({"format_version": FORMAT_VERSION} | asdict(report)))
    return report


def _claim(plan: Synthesis) -> None:
    """Marks ROOT/synthetic as regraft's. Raises if the folder holds someone else's files, which would be replaced."""
    folder = plan.root / SYNTHETIC
    if (report := plan.root / REPORT).is_file() and (version := read_json(report).get("format_version")):
        refuse_later_format(report, version, FORMAT_VERSION)
    elif folder.is_dir() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise InputError(f"{folder}: is where generated texts go, and regraft did not write it. Move the folder away.")
    else:
        replace_file(report, json_bytes({"format_version": FORMAT_VERSION}))


class _Writer:
    """Writes one run's questions, texts and replay, and fills in the report."""

    def __init__(self, plan: Synthesis) -> None:
        assert plan.model.base
        self.plan, self.settings, self.base = plan, plan.settings, plan.model.base
        self.report = Report(plan.generator_name if plan.reads_documents else None)
        self.is_standing = False  # True if the texts are release 0.1's, which only that release's report shows.
        self.tokenizer = load_tokenizer(hub.locate(self.base, weights=False), template_source(plan.model.chat_source))
        self.count = lru_cache(1 << 14)(lambda text: len(encode(self.tokenizer, [text])[0]))

    def write_about_documents(self, dry_run: bool, children: ExitStack) -> None:
        plan, report, endpoint = self.plan, self.report, self.settings.endpoint
        if standing := standing_report(plan, key := documents_key(plan, self.tokenizer)):
            log.info(
                "the texts that regraft 0.1 wrote are kept. To have new ones written, delete %s", plan.root / TEXTS
            )
            self.report, self.is_standing = standing, True
            return
        name = str(plan.generator_name)
        generator = ServedGenerator(endpoint, plan.root, children) if endpoint else self._local(name, children)
        asker = Asker(generator, plan.root, plan.earlier_runs)
        corpus = Corpus(plan, self.tokenizer, self.count, key)
        report.passages, report.source_tokens = corpus.passages, corpus.tokens
        report.budget = round(self.settings.times_of(corpus.tokens) * corpus.tokens)
        examined = heapq.nsmallest(
            plan.questions, corpus, key=lambda passage: seed_of(self.settings.seed, passage.content)
        )
        most = math.ceil(plan.questions / corpus.passages)
        tests = [Questions(self._grounding(passage), self.settings, most, name) for passage in examined]
        if endpoint or dry_run:
            self._announce(asker, tests, corpus)
        if dry_run:
            return
        exam = _asking_anew(asker, lambda: tests, partial(self._exam, asker, tests))
        trained: Iterable[str] = (passage.text for passage in corpus)
        if self.settings.writes_texts:
            tasks, write = partial(self._texts, corpus, exam), partial(self._write_texts, asker, corpus, exam)
            report.files["texts"] = _asking_anew(asker, tasks, write)
            report.warnings += self._shortfalls(report.files["texts"], corpus)
            trained = chain(trained, self._trained_texts())
        if tests:
            questions = [*_without_trained_questions(exam, trained, plan.questions), *self._uncovered(asker, corpus)]
            report.files["questions"] = write_rows(plan, QUESTIONS, questions, _OWN_QUESTIONS)
        report.asked += asker.asked

    def write_replay(self, children: ExitStack) -> None:
        plan, replay = self.plan, self.plan.data.replay
        assert replay
        written = Written(texts=DataSource(path=str(plan.root / TEXTS)) if self.settings.writes_texts else None)
        others = select(plan.data, self.tokenizer, plan.root / TOKEN_CACHE, plan.evaluated, written).train
        tokens = math.ceil(min(replay.tokens_beside(sum(others.token_counts)), self._most_replay()))
        self.report.replay_budget = tokens
        asker = Asker(self._local(self.base, children), plan.root, plan.earlier_runs)
        tasks = samples(tokens, plan.data.max_length, self.settings.seed, self.count, self.base)
        outputs = asker.outputs(tasks, "sampling replay", "token", tokens)
        self.report.files["replay"] = write_rows(plan, REPLAY, outputs, "Name data.replay.corpus")
        self.report.asked += asker.asked

    def _exam(self, asker: Asker, tests: Sequence[Questions]) -> list[Output]:
        """Returns the test questions. Raises if there is none, before any text is paid for."""
        exam = list(asker.outputs(tests, "writing questions", "passage", len(tests)))
        if exam and not any(output.rows for output in exam):
            dropped = sum((output.dropped for output in exam), Counter[str]())
            drops = Tally(QUESTIONS, dropped=dict(dropped.most_common())).drops
            said = next((f" The server refused {output.refusal}." for output in exam if output.refusal), "")
            raise UselessRepliesError(
                f"{self.plan.root / QUESTIONS}: no question is fit to keep: {drops}.{said} "
                f"{advice_for(dropped, _OWN_QUESTIONS)}."
            )
        return exam

    def _uncovered(self, asker: Asker, corpus: Corpus) -> list[Output]:
        """Returns questions about a few held-out passages, which the documents that are trained on do not answer."""
        plan, name = self.plan, str(self.plan.generator_name)
        if not (plan.data.validation or plan.data.validation_fraction):
            return []
        selection = select(plan.data, self.tokenizer, plan.root / TOKEN_CACHE, plan.evaluated)
        passages = islice(held_out_passages(plan.data, selection, self.settings.passage_characters), _HELD_OUT_ASKED)
        tests = [Questions(self._grounding(passage), self.settings, 2, name) for passage in passages]
        outputs = list(asker.outputs(tests, "writing uncovered questions", "passage", len(tests)))
        if not any(output.rows for output in outputs):  # Indexing a large corpus is slow.
            return outputs
        with closing(Index(corpus)) as index:
            for output in outputs:
                unanswered = (row for row in output.rows if not _is_answered(row, index))
                output.rows = [row | {"answer": NOT_COVERED} for row in unanswered]
        return outputs

    def _write_texts(self, asker: Asker, corpus: Corpus, exam: Sequence[Output]) -> Tally:
        """Writes the texts. Raises if most passages get none, unless the run has already trained on what there is."""
        outputs = asker.outputs(self._texts(corpus, exam), "writing texts", "token", self.report.budget)
        fewest = 1 if self._has_trained_on(TEXTS) else math.ceil(corpus.passages / 2)
        return write_rows(self.plan, TEXTS, mixed(outputs), f"Raise synthesize.times. {TRY_ANOTHER_GENERATOR}", fewest)

    def _has_trained_on(self, name: str) -> bool:
        return not self.plan.restart and bool(find_checkpoints(self.plan.root)) and (self.plan.root / name).exists()

    def _most_replay(self) -> float:
        """Returns the most tokens of replay to write.

        A run that has begun gets no more than it had, since its trainer resumes on the tokens that it began with.
        """
        plan = self.plan
        if self._has_trained_on(REPLAY) and plan.data.replay and not plan.data.replay.most_tokens:
            return max(int(read_json(plan.root / REPORT).get("replay_budget", 0)), ENOUGH_REPLAY)
        return plan.most_replay

    def _trained_texts(self) -> Iterator[str]:
        """Returns the generated texts as the trainer will read them, with the user's edits."""
        source = DataSource(path=str(self.plan.root / TEXTS))
        records = read_records(source, self.plan.data, Ledger())
        return (record.content for record in records if isinstance(record.content, str))

    def _local(self, name: str, children: ExitStack) -> LocalGenerator:
        followed_by = self.base if self.plan.samples_replay else None
        return LocalGenerator(name, self.settings, self.plan.trust_remote_code, children, followed_by)

    def _grounding(self, passage: Passage) -> Grounding:
        return Grounding(passage, self.settings.min_overlap, self.count)

    def _texts(self, corpus: Corpus, exam: Sequence[Output]) -> Iterator[Texts]:
        times = self.settings.times_of(corpus.tokens)
        asked = {(output.rows[0]["title"], output.rows[0]["passage"]): output.rows for output in exam if output.rows}
        for passage in corpus if times else ():
            questions = [row["question"] for row in asked.get(passage.content, ())]
            yield Texts(self._grounding(passage), self.settings, times, questions)

    def _announce(self, asker: Asker, tests: Sequence[Task], corpus: Corpus) -> None:
        """Logs how many requests and tokens are about to be sent to the generator."""
        requests = least = most = 0
        for tasks, count in ((tests, len(tests)), (self._texts(corpus, []), corpus.passages)):
            stride = math.ceil(count / _PASSAGES_COUNTED) or 1
            for task in islice(tasks, 0, None, stride):
                if missing := task.output(page := asker.page_of(task)).missing:
                    unanswered = (request for request in task.attempts() if not page.get(request))
                    requests += stride * len(missing)
                    least += stride * sum(self.count(turn) for request in missing for turn in request.turns)
                    most += stride * sum(self.count(turn) for request in unanswered for turn in request.turns)
        where = self.settings.endpoint.url if self.settings.endpoint else asker.generator.name
        size = (
            f"about {least:,} tokens in {requests:,} requests will go to {where}; up to {most:,}, if many are dropped"
        )
        rest = "little or nothing" if corpus.passages > _PASSAGES_COUNTED else "nothing"
        log.info("%s", size if requests else f"{rest} is left to ask of {where}")

    def _shortfalls(self, texts: Tally, corpus: Corpus) -> Iterator[str]:
        for refusal in texts.refusals:
            yield f"the server refused a request about {refusal}."
        if texts.barren:
            yield (
                f"{texts.barren:,} of {corpus.passages:,} passages got no text. "
                f"Raise synthesize.times or synthesize.tokens. {TRY_ANOTHER_GENERATOR}."
            )
        elif texts.tokens < _SHORTFALL * self.report.budget:
            yield (
                f"the texts fill only {texts.tokens / self.report.budget:.0%} of the budget. {TRY_ANOTHER_GENERATOR}."
            )
        if corpus.too_short:
            yield (
                f"{counted(corpus.too_short, 'passage')} of a few words got no text, but are still trained on as they "
                "are."
            )


def _asking_anew(asker: Asker, tasks: Callable[[], Iterable[Task]], write: Callable[[], Result]) -> Result:
    """Calls `write`. If the replies are of no use, they are forgotten, so that a mended generator is asked again.

    If they all came from an earlier run, the generator is asked again at once.
    """
    asked = asker.asked
    try:
        return write()
    except UselessRepliesError:
        if not asker.forget_barren(tasks()) or asker.asked > asked:
            raise
    return _asking_anew(asker, tasks, write)


def _is_answered(row: dict[str, Any], index: Index) -> bool:
    """True if one of the passages that match a question best holds its answer."""
    best = islice(index.search(row["question"]), PASSAGES_SHOWN)
    return any(states(row["answer"], passage.titled()) for passage in best)


def _without_trained_questions(exam: Sequence[Output], trained: Iterable[str], most: int) -> Sequence[Output]:
    """Returns at most `most` test questions, without those that a training text asks and answers.

    A FAQ among the documents may do that, or a generated text about a similar passage.
    """
    rows: list[dict[str, Any]] = [row for output in exam for row in output.rows]
    seen = set()
    for text in trained:
        if rows and _QUESTION_MARK.search(text) and (asked := list(filter(is_question, sentences(text)))):
            answered = (row["question"] for row in rows if row["answer"].casefold() in text.casefold())
            seen |= {question for question in answered if any(asks_one_of([question], sentence) for sentence in asked)}
    for output in exam:
        unseen = [row for row in output.rows if row["question"] not in seen]
        output.dropped[TRAINED_ON] += len(output.rows) - len(unseen)
        output.rows, most = unseen[:most], max(most - len(unseen), 0)
    return exam
