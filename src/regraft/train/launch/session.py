"""Runs training on this node, and starts the trainer again after a failure.

It decides which checkpoint each start resumes from, and whether the trainer then finished, was stopped or failed.
"""

import json
import logging
import os
import shlex
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from regraft.checkpoints.layouts.discovery import find_checkpoints, newest_complete
from regraft.core import hub
from regraft.core.errors import InputError, RegraftError, TransientError, UnfinishedError, explaining_os_errors
from regraft.core.formatting import few
from regraft.core.hardware.cpu import usable_cores
from regraft.core.masking import masked_words
from regraft.core.process.ports import free_port
from regraft.data.tokenizer import template_source
from regraft.run.attempts import ATTEMPTS_FILE, Finished, Launches, read_attempts, write_attempts
from regraft.run.claim import plan_start, set_aside
from regraft.run.locks import lock_in, trainer_lock
from regraft.run.record import RUN, changing, entry_of, forget_run
from regraft.run.resuming import settle
from regraft.run.run_file import write_run_settings
from regraft.train.launch.attempt import DEFAULT_PORT, Attempt
from regraft.train.launch.backends import backend_of
from regraft.train.launch.backends.base import Backend
from regraft.train.launch.fingerprint import base_unless_moved
from regraft.train.launch.job import Batch, Job
from regraft.train.launch.nodes import Fault, Nodes, Order
from regraft.train.launch.output import Output
from regraft.train.launch.record import record_of
from regraft.train.launch.supervision import Ending, Supervisor

MOST_HALVINGS = 16
_OTHER_NODES_SECONDS = 5.0
_OVERRULED = "node 0 ended the attempt"
_NODES_QUOTED = 8

log = logging.getLogger(__name__)


def remembered_batch(backend: Backend) -> Batch | None:
    """Returns the batch settings that the trainer last ran with under this config, or None if none are stored.

    They may have been tuned, or reduced after running out of memory. Resuming is exact only with the same batch.
    """
    batches = entry_of(backend.job.root, RUN, Launches).batches
    with suppress(ValueError, TypeError):
        return Batch(*json.loads(next((batches[key] for key in backend.key.spellings if key in batches), "")))
    return None


def new_job_id(job: Job) -> str:
    return job.train.megatron.task_uuid or time.strftime("%Y.%m.%d-%H.%M.%S")


def attempt_for(
    backend: Backend, batch: Batch, resume: str | None, job_id: str, *, name: str = "", download: bool = True
) -> Attempt:
    """Returns all that one start of the trainer needs. The `name` of a run's first attempt becomes the run's id."""
    job = backend.job
    base, chat_source = job.model.base or "", job.model.chat_source
    if download and backend.needs_local_base:
        base = str(hub.locate(base, weights=not job.train.from_scratch))
        chat_source = str(template_source(chat_source) or "") or None
    port = job.train.master_port or (DEFAULT_PORT if job.train.nodes > 1 else free_port())
    resume_path = str(job.root / resume) if resume else None
    run_id = next((attempt.id for attempt in read_attempts(job.root)), name)
    return Attempt(job, backend.place(), batch, resume_path, port, usable_cores(), base, chat_source, job_id, run_id)


class Session:
    def __init__(
        self,
        job: Job,
        batch: Batch,
        stop: threading.Event,
        on_save: Callable[[], None],
        on_progress: Callable[[float, str], None],
    ) -> None:
        self.job, self.batch, self.stop = job, batch, stop
        self.backend, self.on_save, self.on_progress = backend_of(job), on_save, on_progress
        self._nodes = Nodes(job.root, job.train.node_rank)
        self._locks: list[int] = []
        self._failures, self._job_id = 0, new_job_id(job)
        self._began = time.monotonic()

    @contextmanager
    def claiming(self, settings: dict[str, Any], restart: bool) -> Iterator[None]:
        """Takes the lock that lets only this process train in the run's folder on this node, for the `with` block.

        On node 0, it also moves aside the checkpoints that the trainer would write over, and stores the run's
        `settings`.
        """
        root, train = self.job.root, self.job.train
        with ExitStack() as stack:
            with explaining_os_errors(root):
                root.mkdir(parents=True, exist_ok=True)
                self._locks = [stack.enter_context(lock_in(root, trainer_lock(train.node_rank), root))]
                if train.node_rank == 0:
                    if not restart and not finished_at(self.backend):
                        settle(root)
                    set_aside(root, plan_start(root, base_unless_moved(self.job), restart).in_the_way)
                    if restart:
                        forget_run(root)
                        (root / ATTEMPTS_FILE).unlink(missing_ok=True)  # The set-aside folder has a copy of it.
                    write_run_settings(root, settings)
                    if train.nodes > 1:
                        stack.enter_context(self._nodes.leading())
            yield

    def train(self) -> str:
        """Runs the trainer, and returns a message that says how training finished.

        On node 0 it starts the trainer once, and raises TransientError to ask for a retry. On any other node it starts
        the trainer as often as node 0 says.
        """
        with explaining_os_errors(self.job.root):
            if self.job.train.node_rank:
                return self._follow()
            try:
                ending = self._lead()
            except _RetryError as error:
                raise TransientError(str(error)) from None
            except BaseException as error:
                self._announce("unfinished" if isinstance(error, UnfinishedError) else "failed")
                if isinstance(error, TransientError):  # The retries are used up, or the others have been told to go.
                    raise RegraftError(str(error)) from None
                raise
            self._announce("finished")
            return ending

    def _lead(self) -> str:
        job, root, backend = self.job, self.job.root, self.backend
        if reason := self._why_stop():
            raise UnfinishedError(f"{reason}. Run the same command again to carry on.")
        if finished := finished_at(backend):
            return f"training had already finished, at {finished}"
        settle(root)
        start = plan_start(root, job.model.base)
        set_aside(root, start.in_the_way)
        backend.prepare(start.resume)
        order = Order(
            attempt=uuid.uuid4().hex, job_id=self._job_id, resume=start.resume and start.resume.name, batch=self.batch
        )
        with changing(root, RUN, Launches) as launches:
            launches.batches[backend.key] = json.dumps(self.batch)
        earlier = read_attempts(root)
        attempt = attempt_for(backend, self.batch, order.resume, self._job_id, name=order.attempt)
        write_attempts(root, [*earlier, record_of(attempt, order.attempt, (start.resume and start.resume.step) or 0)])
        if job.train.nodes > 1:
            self._nodes.give(order)
        ending, output = self._run(attempt, order, lambda: next(iter(self._nodes.faults(order.attempt)), None))
        if output.already_finished:  # It has trained nothing.
            write_attempts(root, earlier)
        newest = newest_complete(find_checkpoints(root))
        at_end = newest is not None and (backend.ends_at(newest) or output.already_finished) and not ending.fault
        if ending.stopped and not at_end:
            saved = f"The newest checkpoint is {newest.name}" if newest else "It saved no checkpoint"
            raise UnfinishedError(f"{ending.stopped}, so training stopped. {saved}. Run the same command to carry on.")
        if ending.fault and finished_at(backend):
            raise InputError(f"after its last step, which is saved and is not trained again, {ending.fault.cause}")
        if ending.fault:
            raise self._failure(ending.fault, order)
        if newest is None and 0 < output.step < output.total:
            raise UnfinishedError(
                f"the trainer exited with 0 at step {output.step} of {output.total}, unsaved: it left no complete "
                f"checkpoint in {root}."
            )
        if newest is None:
            raise InputError(
                f"{root}: the trainer exited with 0, but saved no complete checkpoint here. Does it save elsewhere?"
            )
        if backend.ends_at(newest) is False and not at_end and not newest.ended_by_choice:
            raise UnfinishedError(
                f"the trainer exited with 0 at {newest.name}, before its last step. Run it again to resume."
            )
        with changing(root, newest.name, Finished) as ended:
            ended.settings.append(backend.key)
            ended.time_ns = time.time_ns()
        backend.tidy()
        return f"training finished, at {newest.name}"

    def _failure(self, fault: Fault, order: Order) -> Exception:
        """Returns the error to raise after the trainer has failed: a `_RetryError` if it is to start again."""
        train = self.job.train
        faults = [fault]
        if train.nodes > 1:  # Here a fault elsewhere shows only as a broken connection.
            self._nodes.give(Order(attempt=f"after-{order.attempt}"))
            deadline = time.monotonic() + _OTHER_NODES_SECONDS
            while len(self._nodes.faults(order.attempt)) < train.nodes - 1 and time.monotonic() < deadline:
                time.sleep(0.1)
            faults += self._nodes.faults(order.attempt)
        fault = max(faults, key=lambda reported: (reported.permanent, reported.out_of_memory))
        if not (fault.permanent or fault.out_of_memory):  # Nothing tells which node failed first, so each is quoted.
            causes = dict.fromkeys(reported.cause for reported in faults if not reported.cause.endswith(_OVERRULED))
            fault = Fault(cause=few(causes, _NODES_QUOTED))
        if fault.permanent:
            return InputError(fault.cause)
        if fault.out_of_memory:
            smaller = self.batch.halved()
            if fixed := self.backend.why_batch_is_fixed or (None if smaller else "the micro-batch is already 1"):
                return InputError(
                    f"out of memory, and {fixed}. Shorten the sequences, turn on gradient checkpointing, "
                    f"or use ZeRO with offload. {fault.cause}"
                )
            assert smaller
            self.batch = smaller
            return _RetryError(f"out of memory. The next attempt has {smaller}. {fault.cause}")
        self._failures += 1
        return _RetryError(fault.cause) if self._failures <= train.retries else RegraftError(fault.cause)

    def _follow(self) -> str:
        """On every node but node 0: starts the trainer whenever node 0 says so, until training is over."""
        order: Order | None = None
        while finished_at(self.backend) is None:
            order = self._nodes.next_order(order, self.job.train.join_seconds, self.stop)
            if order.verdict == "finished":
                break
            if order.verdict:
                raise (UnfinishedError if order.verdict == "unfinished" else RegraftError)(
                    f"node 0 says that training is {order.verdict}. Its log has the cause."
                )
            if order.batch is None:
                continue
            attempt = attempt_for(self.backend, order.batch, order.resume, order.job_id)
            ending, _ = self._run(attempt, order, partial(self._overruled, order))
            if ending.fault:
                cause = f"node {self.job.train.node_rank}: {ending.fault.cause}"
                log.error("%s", cause)
                self._nodes.report(order.attempt, ending.fault.model_copy(update={"cause": cause}))
        return "training finished"

    def _overruled(self, order: Order) -> Fault | None:
        current = self._nodes.current()
        is_over = current not in (None, order) and current and current.verdict in (None, "failed")
        return Fault(cause=_OVERRULED) if is_over else None

    def _run(self, attempt: Attempt, order: Order, why_abandon: Callable[[], Fault | None]) -> tuple[Ending, Output]:
        train = self.job.train
        plan = self.backend.plan(attempt, dict(os.environ))
        origin = f"resuming from {order.resume}" if order.resume else "from the start"
        log.info("starting the trainer, %s: %s", origin, attempt.placement)
        for path, text in plan.files.items():
            if path.name == "accelerate.yaml":
                log.info("%s:\n%s", path, text.rstrip())
        log.info("%s", shlex.join(masked_words(plan.argv)))
        supervisor = Supervisor(
            root=self.job.root,
            grace=train.stop_grace,
            stall_seconds=train.stall_seconds if train.node_rank == self.backend.printing_node else 0,
            locks=self._locks,
            why_stop=self._why_stop,
            why_abandon=why_abandon if train.nodes > 1 else lambda: None,
            on_progress=self.on_progress,
            on_save=self.on_save,
            log_suffix=f"_node{train.node_rank}" if train.node_rank else "",
        )
        output = self.backend.parser(self._began)
        return supervisor.run(plan, output), output

    def _why_stop(self) -> str | None:
        if self.stop.is_set():
            return "the run was told to stop"
        limit = self.job.train.max_hours
        return (
            f"the limit of {limit:g} hours is reached"
            if limit and time.monotonic() - self._began > limit * 3600
            else None
        )

    def _announce(self, verdict: Any) -> None:
        if self.job.train.nodes > 1:
            with suppress(OSError):
                self._nodes.give(Order(attempt="verdict", verdict=verdict))


class _RetryError(Exception):
    """The trainer failed, and will be started again."""


def finished_at(backend: Backend) -> str | None:
    """Returns the name of the run's last checkpoint if training with the current settings has finished, or None."""
    root = backend.job.root
    newest = newest_complete(find_checkpoints(root))
    if newest is None:
        return None
    if not {*backend.key.spellings}.isdisjoint(entry_of(root, newest.name, Finished).settings):
        return newest.name
    # A script cannot be asked, and Trainer, resumed at its last step, would train one more.
    launched = entry_of(root, RUN, Launches).batches.keys()
    ended_well = not launched or (launched <= {*backend.key.spellings} and not newest.why_not_resumable)
    return newest.name if not backend.knows_it_has_finished and backend.ends_at(newest) and ended_well else None
