"""What the steps of one merge share, and the steps themselves: graft, verify, upload, clean up."""

import logging
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from regraft.checkpoints.checkpoint import Checkpoint
from regraft.checkpoints.model_files import ADAPTER_CONFIG, GRAFT_FOLDER
from regraft.checkpoints.reading import open_model
from regraft.errors import BusyError, InputError, PassingError, StoppedError, UsageError
from regraft.evaluate.exam import Exam
from regraft.evaluate.judge import Judge
from regraft.graft.manifest import Manifest
from regraft.graft.settings import GraftSettings, ModelSettings
from regraft.graft.sources import Donors
from regraft.hardware.gpus import reset_idle_gpus
from regraft.merging import job
from regraft.merging.background import Turns
from regraft.merging.settings import MergeSettings
from regraft.process.calls import Caller, Result, call_in_child, send_progress
from regraft.publish.backup import back_up, back_up_undo_records
from regraft.publish.grafts import publish_graft
from regraft.publish.owner import Sender, Traits
from regraft.publish.receipts import audit_receipts, has_receipts
from regraft.publish.settings import PublishSettings
from regraft.publish.transfer import MismatchError
from regraft.retention.delete import Cleaned, clean
from regraft.retention.settings import RetentionSettings
from regraft.root.journal import lock_in
from regraft.root.scores import Scorecard, best_of, link_best
from regraft.root.survey import Entry, cards_of, survey
from regraft.root.uploads import Uploads
from regraft.root.wanted import Wanted
from regraft.storage import free_bytes, tree_bytes
from regraft.weights.blocks import Progress
from regraft.weights.dtypes import SAVE_DTYPES
from regraft.wording import size_text

log = logging.getLogger(__name__)


@dataclass
class Work:
    root: Path
    donors: Donors | None  # None in a run that grafts nothing.
    graft_settings: GraftSettings
    settings: MergeSettings
    retention: RetentionSettings | None  # None: nothing is deleted.
    exam: Exam | None = None  # None: nothing is scored.
    publishing: PublishSettings = field(default_factory=PublishSettings)
    traits: Traits | None = None
    redo_final: bool = False
    trainers_gpus: frozenset[str] = frozenset()
    stop: threading.Event = field(default_factory=threading.Event)
    wake: threading.Event = field(default_factory=threading.Event)  # Set when it is worth looking at ROOT again.
    trainer_needs: int = 0  # The size of a running trainer's next checkpoint; 0 with no trainer.
    seconds: dict[str, float] = field(default_factory=dict)
    freed: dict[str, int] = field(default_factory=dict)
    published: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.grafting, self.uploading = Turns(self.settings.parallel, self.wake), Turns(1, self.wake)
        self._on_a_node: Caller | None = None
        self._exam_key: str | None = None
        self._children = 0
        self._children_changed = threading.Condition()

    def prepare(self, model: ModelSettings, may_export: bool = False) -> None:
        """Finds the residual once for the whole run, so that every graft uses the same commit of a hub model."""
        self.donors = locate_donors(model, self.graft_settings, may_export)
        if self.exam:
            self.exam.check(model, self.graft_settings)
            self._exam_key = self.exam.judging_key()
        if python := self.settings.python_bin:
            _check_interpreter(python)

    def spread(self, on_a_node: Caller, nodes: int) -> None:
        """From here on, the children that graft and verify are started by `on_a_node`."""
        self._on_a_node, self.grafting = on_a_node, Turns(self.settings.parallel * nodes, self.wake)

    @property
    def sender(self) -> Sender:
        return Sender(self.root, self.publishing, self.traits)

    @property
    def redo(self) -> job.Redo:
        return job.Redo(done=not self.settings.skip_done, final=self.redo_final)

    def wanted(self) -> Wanted | None:
        return Wanted(self.donors.records(), self.graft_settings.options(), self._exam_key) if self.donors else None

    def survey(self) -> list[Entry]:
        return survey(self.root, self.wanted())

    def why_no_room(self, checkpoint: Checkpoint) -> str | None:
        """A graft must leave room for the trainer's next checkpoint, on the disk and within the budget."""
        is_cleaned = bool(checkpoint.why_incomplete) and (checkpoint.path / GRAFT_FOLDER).is_dir()
        count = (open_model(checkpoint.path / GRAFT_FOLDER) if is_cleaned else checkpoint).value_count
        if (
            self.donors
            and ADAPTER_CONFIG in checkpoint.contents
            and (whole := self.donors.residual or self.donors.base)
        ):
            count = open_model(whole.folder).value_count
        size = count * SAVE_DTYPES[self.graft_settings.save_dtype].size
        room = free_bytes(self.root)
        if self.trainer_needs and self.retention and self.retention.disk_budget:
            room = min(room, self.retention.disk_budget - tree_bytes(self.root))
        if self.trainer_needs:  # Those under way may have most of their files still to write.
            room -= size * len(self.grafting.active - {checkpoint.name})
        if room >= size + self.trainer_needs:
            return None
        trainer = f", and the trainer's next checkpoint {size_text(self.trainer_needs)}" if self.trainer_needs else ""
        return f"its graft needs {size_text(size)}{trainer}; there is room for {size_text(max(room, 0))}"

    def graft(self, checkpoint: Checkpoint, progress: Progress | None = None) -> Manifest | None:
        assert self.donors
        call = partial(
            job.graft_in_place,
            checkpoint.afresh(),
            self.donors,
            self.graft_settings,
            self.redo,
            send_progress,
            self._judge(),
        )
        with self.grafting.taking(checkpoint.name):
            if self.trainer_needs and (problem := self.why_no_room(checkpoint)):
                raise PassingError(f"{checkpoint.path}: {problem}. Free some space.")
            started = time.monotonic()
            manifest = self._call(checkpoint.name, call, progress, self._on_a_node)
        if manifest:
            self.seconds[checkpoint.name] = time.monotonic() - started
            if self.settings.drop_caches:
                job.drop_caches(checkpoint, self.donors)
            if self.settings.gpu_reset and not self.trainer_needs:
                reset_idle_gpus()
        return manifest

    def verify(self, checkpoint: Checkpoint) -> None:
        if self.trainer_needs or self._on_a_node:  # Only a process of its own can have a lower priority.
            self._call(checkpoint.name, partial(job.read_back, checkpoint.afresh()), caller=self._on_a_node)
        else:
            with self.counted_child():
                job.read_back(checkpoint.afresh(), self._raise_if_stopped)

    def evaluate(self, checkpoint: Checkpoint) -> Scorecard:
        judge = self._judge()
        assert judge
        card = self._call(checkpoint.name, partial(judge.judge, checkpoint.afresh()))
        if card.judged_with != self._exam_key:
            raise InputError(f"{checkpoint.path}: the evaluation's data changed during the run. Run it again.")
        self.link_best()
        return card

    def link_best(self) -> None:
        link_best(self.root, best_of(cards_of(self.survey())))

    def expect_uploads(self, *, only_these: bool) -> None:
        settings = self.publishing
        Uploads(self.root).expect(settings.to, settings.grafts, settings.backup, only_these=only_these)

    def publish(self, entry: Entry) -> str:
        call = partial(publish_graft, self.sender, replace(entry, checkpoint=entry.checkpoint.afresh()))
        with self.uploading.taking(upload_of(entry)):
            try:
                self.published[entry.name] = self._call(entry.name, call)
            except MismatchError:
                self.verify(entry.checkpoint)  # The fault may be on this side, and then the graft is made again.
                raise
        return self.published[entry.name]

    def back_up_undo(self) -> None:
        self._call("the undo records", partial(back_up_undo_records, self.sender))

    def back_up(self, checkpoint: Checkpoint) -> str | None:
        return self._call(checkpoint.name, partial(back_up, self.sender, checkpoint.afresh()))

    def audit_receipts(self) -> None:
        if has_receipts(self.root):
            self._call("the copies", partial(audit_receipts, self.root))

    def clean_up(self, skip: set[str]) -> Cleaned:
        assert self.retention
        if not self.retention.allow_unpublished:
            self.audit_receipts()
        cleaned = self._call("clean-up", partial(clean, self.root, self.wanted(), self.retention, self.donors, skip))
        for name, size in cleaned.freed.items():
            self.freed[name] = self.freed.get(name, 0) + size
        return cleaned

    def end(self) -> None:
        """Stop every child, and wait until each has tidied up. A task that only waits to retry is left behind."""
        self.stop.set()
        with self._children_changed:
            self._children_changed.wait_for(lambda: not self._children)

    @contextmanager
    def counted_child(self) -> Iterator[None]:
        with self._children_changed:
            if self.stop.is_set():
                raise StoppedError("the run was stopped")
            self._children += 1
        try:
            yield
        finally:
            with self._children_changed:
                self._children -= 1
                self._children_changed.notify_all()

    def _judge(self) -> Judge | None:
        reserved = self.trainers_gpus if self.trainer_needs else frozenset()
        return Judge(self.root, self.exam, self.donors, reserved) if self.exam and self.donors else None

    def _raise_if_stopped(self, _done: int, _total: int) -> None:
        if self.stop.is_set():
            raise StoppedError("the run was stopped")

    def _call(
        self, subject: str, call: Callable[[], Result], progress: Progress | None = None, caller: Caller | None = None
    ) -> Result:
        python, background = self.settings.python_bin, bool(self.trainer_needs)
        with self.counted_child():
            return (caller or call_in_child)(
                subject, call, self.stop, python=python, background=background, progress=progress
            )


def upload_of(entry: Entry) -> str:
    """The name that it runs, and fails, under."""
    return f"the upload of {entry.name}"


def locate_donors(model: ModelSettings, graft: GraftSettings, may_export: bool = False) -> Donors:
    return Donors.locate(model.residual, model.base, model.instruct, graft.options(), may_export)


@contextmanager
def only_scheduled_merge(root: Path) -> Iterator[bool]:
    """False if another scheduled merge is at work on ROOT. A lock, since Prefect's limits outlive a killed run."""
    with ExitStack() as stack:
        try:
            stack.enter_context(lock_in(root, "scheduled-merge", root))
        except BusyError:
            log.info("the last scheduled merge is still at work, so this one does nothing")
            yield False
        else:
            yield True


def _check_interpreter(python: str) -> None:
    try:
        subprocess.run([python, "-P", "-c", "import regraft.merging.job"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        raise UsageError(
            f"{python}: cannot run regraft. Install regraft in it, or unset PYTHON_BIN (merge.python_bin)."
        ) from None
