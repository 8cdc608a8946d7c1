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

from regraft.errors import BusyError, InputError, StoppedError, TransientError, UsageError
from regraft.evaluate.evaluator import Evaluator
from regraft.evaluate.suite import EvalSuite
from regraft.formatting import size_text
from regraft.graft.manifest import Manifest
from regraft.graft.settings import GraftSettings, ModelSettings
from regraft.graft.sources import ResidualSource
from regraft.hardware.gpus import reset_idle_gpus
from regraft.layouts.checkpoint import Checkpoint
from regraft.layouts.model_files import ADAPTER_CONFIG, GRAFT_FOLDER
from regraft.layouts.reading import open_model
from regraft.merging import job
from regraft.merging.background import Turns
from regraft.merging.settings import MergeSettings
from regraft.process.calls import Caller, Result, call_in_child, send_progress
from regraft.publish.backup import back_up, back_up_undo_records
from regraft.publish.grafts import publish_graft
from regraft.publish.owner import RunFingerprint, Sender
from regraft.publish.receipts import audit_receipts, has_receipts
from regraft.publish.settings import PublishSettings
from regraft.publish.transfer import MismatchError
from regraft.retention.delete import Cleaned, clean
from regraft.retention.settings import RetentionSettings
from regraft.rundir.markers import lock_in
from regraft.rundir.scan import CheckpointStatus, scan, scores_by_name
from regraft.rundir.scores import Scores, best_of, link_best
from regraft.rundir.spec import GraftSpec
from regraft.rundir.uploads import Uploads
from regraft.storage import free_bytes, tree_bytes
from regraft.weights.blocks import Progress
from regraft.weights.dtypes import SAVE_DTYPES

log = logging.getLogger(__name__)


@dataclass
class Work:
    root: Path
    residual_source: ResidualSource | None  # None in a run that grafts nothing.
    graft_settings: GraftSettings
    settings: MergeSettings
    retention: RetentionSettings | None  # None: nothing is deleted.
    suite: EvalSuite | None = None  # None: nothing is scored.
    publishing: PublishSettings = field(default_factory=PublishSettings)
    traits: RunFingerprint | None = None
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
        self._suite_key: str | None = None
        self._children = 0
        self._children_changed = threading.Condition()

    def prepare(self, model: ModelSettings, may_export: bool = False) -> None:
        """Finds the residual once for the whole run, so that every graft uses the same commit of a hub model."""
        self.residual_source = locate_residual(model, self.graft_settings, may_export)
        if self.suite:
            self.suite.check(model, self.graft_settings)
            self._suite_key = self.suite.verdict_key()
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

    def spec(self) -> GraftSpec | None:
        return (
            GraftSpec(self.residual_source.records(), self.graft_settings.options(), self._suite_key)
            if self.residual_source
            else None
        )

    def scan(self) -> list[CheckpointStatus]:
        return scan(self.root, self.spec())

    def why_no_room(self, checkpoint: Checkpoint) -> str | None:
        """A graft must leave room for the trainer's next checkpoint, on the disk and within the budget."""
        is_cleaned = bool(checkpoint.why_incomplete) and (checkpoint.path / GRAFT_FOLDER).is_dir()
        count = (open_model(checkpoint.path / GRAFT_FOLDER) if is_cleaned else checkpoint).value_count
        if (
            self.residual_source
            and ADAPTER_CONFIG in checkpoint.contents
            and (whole := self.residual_source.residual or self.residual_source.base)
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
        assert self.residual_source
        call = partial(
            job.graft_in_place,
            checkpoint.reload(),
            self.residual_source,
            self.graft_settings,
            self.redo,
            send_progress,
            self._evaluator(),
        )
        with self.grafting.taking(checkpoint.name):
            if self.trainer_needs and (problem := self.why_no_room(checkpoint)):
                raise TransientError(f"{checkpoint.path}: {problem}. Free some space.")
            started = time.monotonic()
            manifest = self._call(checkpoint.name, call, progress, self._on_a_node)
        if manifest:
            self.seconds[checkpoint.name] = time.monotonic() - started
            if self.settings.drop_caches:
                job.drop_caches(checkpoint, self.residual_source)
            if self.settings.gpu_reset and not self.trainer_needs:
                reset_idle_gpus()
        return manifest

    def verify(self, checkpoint: Checkpoint) -> None:
        if self.trainer_needs or self._on_a_node:  # Only a process of its own can have a lower priority.
            self._call(checkpoint.name, partial(job.read_back, checkpoint.reload()), caller=self._on_a_node)
        else:
            with self.counted_child():
                job.read_back(checkpoint.reload(), self._raise_if_stopped)

    def evaluate(self, checkpoint: Checkpoint) -> Scores:
        evaluator = self._evaluator()
        assert evaluator
        scores = self._call(checkpoint.name, partial(evaluator.evaluate, checkpoint.reload()))
        if scores.judged_with != self._suite_key:
            raise InputError(f"{checkpoint.path}: the evaluation's data changed during the run. Run it again.")
        self.link_best()
        return scores

    def link_best(self) -> None:
        link_best(self.root, best_of(scores_by_name(self.scan())))

    def expect_uploads(self, *, only_these: bool) -> None:
        settings = self.publishing
        Uploads(self.root).expect(settings.to, settings.grafts, settings.backup, only_these=only_these)

    def publish(self, status: CheckpointStatus) -> str:
        call = partial(publish_graft, self.sender, replace(status, checkpoint=status.checkpoint.reload()))
        with self.uploading.taking(upload_of(status)):
            try:
                self.published[status.name] = self._call(status.name, call)
            except MismatchError:
                self.verify(status.checkpoint)  # The fault may be on this side, and then the graft is made again.
                raise
        return self.published[status.name]

    def back_up_undo(self) -> None:
        self._call("the undo records", partial(back_up_undo_records, self.sender))

    def back_up(self, checkpoint: Checkpoint) -> str | None:
        return self._call(checkpoint.name, partial(back_up, self.sender, checkpoint.reload()))

    def audit_receipts(self) -> None:
        if has_receipts(self.root):
            self._call("the copies", partial(audit_receipts, self.root))

    def clean_up(self, skip: set[str]) -> Cleaned:
        assert self.retention
        if not self.retention.allow_unpublished:
            self.audit_receipts()
        cleaned = self._call(
            "clean-up", partial(clean, self.root, self.spec(), self.retention, self.residual_source, skip)
        )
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

    def _evaluator(self) -> Evaluator | None:
        reserved = self.trainers_gpus if self.trainer_needs else frozenset()
        return (
            Evaluator(self.root, self.suite, self.residual_source, reserved)
            if self.suite and self.residual_source
            else None
        )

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


def upload_of(status: CheckpointStatus) -> str:
    """The name that it runs, and fails, under."""
    return f"the upload of {status.name}"


def locate_residual(model: ModelSettings, graft: GraftSettings, may_export: bool = False) -> ResidualSource:
    return ResidualSource.locate(model.residual, model.base, model.instruct, graft.options(), may_export)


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
