"""Runs one `LaunchPlan` to its end: forwards the trainer's output, and stops the trainer when necessary."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.core.process.supervisor import Command, started
from regraft.train.launch.nodes import Fault
from regraft.train.launch.output import Output, is_only_progress, is_save
from regraft.train.launch.plan import LaunchPlan

_CHECK_SECONDS = 0.25
_REPORT_SECONDS = 10.0
# Output beyond this rate goes only to the log file. Forwarding a flood would take a core from the trainer, and fill the
# flow's memory.
_LINES_A_SECOND, _CHARACTERS_A_LINE = 200, 200

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ending:
    """How the trainer's process ended: why it failed, if it did, and why regraft stopped it, if it did."""

    fault: Fault | None
    stopped: str | None  # Why regraft asked the trainer to stop, if it did.


class _Forwarder:
    """Copies the trainer's output lines into regraft's log at a limited rate, and skips the older ones of a flood."""

    def __init__(self) -> None:
        self._allowance, self._time, self._left_out = 5.0 * _LINES_A_SECOND, time.monotonic(), 0

    def forward(self, lines: list[str]) -> None:
        then, self._time = self._time, time.monotonic()
        self._allowance = min(self._allowance + (self._time - then) * _LINES_A_SECOND, 5 * _LINES_A_SECOND)
        offered, shown = [line for line in lines if not is_only_progress(line)], list[str]()
        while offered and self._allowance >= 1:
            shown.append(offered.pop())
            self._allowance -= max(len(shown[-1]) / _CHARACTERS_A_LINE, 1)
        self._left_out += len(offered)
        if shown and self._left_out:
            log.info("(%d lines of the trainer's output are only in the log file)", self._left_out)
            self._left_out = 0
        for line in reversed(shown):
            log.info("%s", line)


@dataclass(frozen=True)
class Supervisor:
    """Starts a trainer and watches it for progress, saves, stalls and reasons to stop."""

    root: Path
    grace: float
    stall_seconds: float
    locks: Sequence[int]
    why_stop: Callable[[], str | None]  # A reason to save and stop.
    why_abandon: Callable[[], Fault | None]  # A reason to kill the trainer at once.
    on_progress: Callable[[float, str], None]
    on_save: Callable[[], None]
    log_suffix: str = ""

    def run(self, plan: LaunchPlan, output: Output) -> Ending:
        plan.write_files()
        log_file = plan.log or self._new_log()
        log.info("the trainer's output also goes to %s", log_file)
        fault, stopped = None, None
        last_progress, reported, reported_step = time.monotonic(), -math.inf, 0
        saving, forwarder = self._newest_change(), _Forwarder()
        with started(
            Command(plan.argv, plan.env, plan.cwd, log_file, self.grace, trains_in=self.root, locks=self.locks)
        ) as child:
            for lines in child.ticks(_CHECK_SECONDS):
                now = time.monotonic()
                if any([output.read(line) for line in lines]):  # noqa: C419  Every line must be read.
                    last_progress = now
                forwarder.forward(lines)
                if any(map(is_save, lines)):
                    self.on_save()
                is_due = now - reported > _REPORT_SECONDS or output.step == output.total
                if output.step != reported_step and is_due:
                    reported, reported_step = now, output.step
                    self.on_progress(output.step / max(output.total, 1), output.summary)
                if fault or child.status is not None:
                    continue
                if not stopped and (stopped := self.why_stop()):
                    log.warning("%s: the trainer has %g s to save and stop", stopped, self.grace)
                    child.stop()
                if self.stall_seconds and not stopped and now - last_progress > self.stall_seconds:
                    before, saving = saving, self._newest_change()
                    last_progress = now
                    if before == saving:
                        fault = Fault(cause=f"the trainer made no progress for {self.stall_seconds:g} s, and was ended")
                if fault := fault or _permanent(output) or (None if stopped else self.why_abandon()):
                    child.kill()  # The trainer gets no chance to save, because its state is not worth keeping.
        assert child.status is not None
        fault = fault or _permanent(output)
        if not fault and child.status:
            fault = Fault(cause=f"{output.cause(child.status)} (see {log_file})", out_of_memory=output.out_of_memory)
        return Ending(fault, stopped)

    def _newest_change(self) -> float:
        """Returns when a checkpoint was last written to. A long save prints nothing, but counts as progress."""
        return max((checkpoint.last_change for checkpoint in find_checkpoints(self.root)[-2:]), default=0)

    def _new_log(self) -> Path:
        folder = self.root / "logs"
        folder.mkdir(exist_ok=True)
        stem = f"training_{time.strftime('%Y%m%d_%H%M%S')}{self.log_suffix}"
        names = (f"{stem}.{number}.log" if number else f"{stem}.log" for number in count())
        return next(folder / name for name in names if not (folder / name).exists())


def _permanent(output: Output) -> Fault | None:
    return Fault(cause=output.permanent_error, permanent=True) if output.permanent_error else None
