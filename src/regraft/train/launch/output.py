"""Reads a trainer's progress and failures from its output: the built-in trainer's, Trainer's or Megatron's."""

import math
import re
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from regraft.core.process.supervisor import describe_status
from regraft.train.builtin.spec import ALREADY_FINISHED, PERMANENT_ERROR

_OUR_STEP = re.compile(r"\bstep (\d+)/(\d+)(?: loss \S+ tokens (\d+))?")
_MEGATRON_STEP = re.compile(r"\biteration +(\d+)/ *(\d+) \|(?: consumed samples: +(\d+))?")
# tqdm's bar without a label. A bar with a label counts something other than steps.
_BAR = re.compile(r"^\s*\d+%\|[^|]*\| *(\d+)/(\d+) \[")
_LOSS = re.compile(
    r"(?<![\w/-])(?P<label>[a-z][\w/-]*[ _/-])?['\"]?loss['\"]?\s*[:= ]\s*['\"]?"
    r"(?P<value>nan|-?inf|\d+\.?\d*(?:e[-+]?\d+)?)\b",
    re.I,
)
_TRAINING_LABEL = re.compile(r"(train(ing)?|lm|step|iter\w*|batch)[ _/=-]?\d*[ _/-]", re.I)
_OF_A_STEP = re.compile(r"(?<![a-z])(step|iter|iteration|it|batch|epoch)s?\W{0,5}\d|\d+/\d+ \[|'loss':", re.I)
_NOT_TRAINING = re.compile(r"(?<![a-z])(eval\w*|val|valid\w*|dev|test\w*|best)(?![a-z])", re.I)
_HIDDEN_NAN = re.compile(
    r"'loss': '?0(\.0+)?'?, 'grad_norm': '?nan"  # Trainer logs a NaN loss as 0.
    r"|^(?!.*lm loss:).*number of nan iterations: +[1-9]"  # Megatron leaves a NaN loss out of its line.
    r"|found (NaN|Inf) in local (forward|grad norm)"
)
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|out of memory|DefaultCPUAllocator: can't allocate|STATUS_ALLOC_FAILED")
_EXCEPTION = re.compile(r"(?:\[rank\d+\]: )?((?:\w+\.)*\w*(?:Error|Exception)(?::.*)?)")
_FROM_THE_LAUNCHER = ("ChildFailedError", "CalledProcessError")
_WORKER_STATUS = re.compile(r"failed \(exitcode: (-?\d+)\)|exits with return code = (-?\d+)")
_RATE_WINDOW = 20
_DIVERGED = "the loss became NaN or infinite. Lower the learning rate, or else set train.stop_on_nan: false."
HOW_TO_RESUME = (
    "have the script load the checkpoint that {resume} in train.script_args, or the variable REGRAFT_RESUME, names. "
    "Or pass --restart, which moves the checkpoints aside."
)


@dataclass
class Resuming:
    """Detects from a script's log that the script is repeating steps that its resume checkpoint already has."""

    checkpoint: str
    step: int
    totals: Collection[int]  # The run's possible numbers of steps. A count toward another total is not of steps.
    # Trainer's bar jumps over the steps that are done. Another loop's bar may count through them.
    has_trainers_bar: bool
    _repeated: int = 0
    _is_past: bool = False

    def why_stop(self, step: int, total: int, line: str) -> str | None:
        """Returns a message if the user's script is training steps again that its checkpoint has, and else None.

        Call it for each log line that shows a new step, and end the script if it returns a message. It takes two
        repeated steps, because a script may merely mention one earlier step.
        """
        if total not in self.totals or self._is_past:
            return None
        self._is_past = step > self.step
        is_trained = _training_loss(line) is not None or (self.has_trainers_bar and _BAR.search(line))
        if is_trained and 0 < step < self.step:
            self._repeated += 1
        if self._repeated < 2:
            return None
        return (
            f"your script trained step {step} again, when it was to resume from {self.checkpoint}. It was ended, "
            f"since it would write over its checkpoints. To go on, {HOW_TO_RESUME}"
        )


@dataclass
class Output:
    """What is known about a running trainer from the lines that it has printed so far."""

    price_per_hour: float | None = None
    started: float = field(default_factory=time.monotonic)  # When the whole run began, for its cost.
    tokens_a_unit: int = 1  # Megatron's log counts sequences, and not tokens.
    stops_on_nan: bool = True
    # Each pattern's groups are the step, the total, and perhaps the tokens so far.
    step_patterns: tuple[re.Pattern[str], ...] = (_OUR_STEP, _MEGATRON_STEP, _BAR)
    resuming: Resuming | None = None
    step: int = 0
    total: int = 0
    loss: float | None = None
    permanent_error: str | None = None
    out_of_memory: bool = False
    already_finished: bool = False
    exception: str | None = None
    worker_status: int | None = None
    last_line: str = ""
    _marks: deque[tuple[float, int, int | None]] = field(default_factory=lambda: deque(maxlen=_RATE_WINDOW))

    def read(self, line: str) -> bool:
        """Parses one line of the trainer's output, and returns True if the line shows that the trainer is not stalled.

        Before the first training step, every line counts as progress.
        """
        line = line[:2000]
        if (loss := _training_loss(line)) is not None:
            self.loss = loss
        if self.stops_on_nan and (not math.isfinite(loss or 0) or _HIDDEN_NAN.search(line)):
            self.permanent_error = self.permanent_error or _DIVERGED
        if PERMANENT_ERROR in line:
            self.permanent_error = line.partition(PERMANENT_ERROR)[2]
        self.already_finished |= ALREADY_FINISHED in line
        self.out_of_memory |= _OUT_OF_MEMORY.search(line) is not None
        if (found := _EXCEPTION.fullmatch(line.strip())) and not any(name in line for name in _FROM_THE_LAUNCHER):
            self.exception = self.exception or found[1]
        if self.worker_status is None and (found := _WORKER_STATUS.search(line)):
            status = int(found[1] or found[2])
            self.worker_status = status if status >= 0 else 128 - status
        found = next(filter(None, (pattern.search(line) for pattern in self.step_patterns)), None)
        if not found:
            self.last_line = line
            return not self._marks or is_save(line) or line.lstrip().startswith(("validation loss", "Evaluating iter"))
        step, total, *tokens = map(int, filter(None, found.groups()))
        if total < self.total:  # This is the bar of an evaluation.
            return True
        advanced = (step, total) != (self.step, self.total)
        if advanced:
            self.step, self.total = step, total
            self._marks.append((time.monotonic(), step, tokens[0] * self.tokens_a_unit if tokens else None))
            # The trainer has recovered from any error that it printed before.
            self.exception, self.out_of_memory = None, False
            if self.resuming and (why := self.resuming.why_stop(step, total, line)):
                self.permanent_error = self.permanent_error or why
        return advanced

    @property
    def summary(self) -> str:
        """One line about the progress: the step, the loss, the speed, the time left and the cost."""
        parts = [f"step {self.step}/{self.total}", *([f"loss {self.loss:.4f}"] if self.loss is not None else [])]
        hours, hours_left = (time.monotonic() - self.started) / 3600, None
        (then, first_step, first_tokens), (now, step, tokens) = self._marks[0], self._marks[-1]
        if now > then and step > first_step:
            if tokens is not None and first_tokens is not None:
                parts.append(f"{(tokens - first_tokens) / (now - then):,.0f} tokens/s")
            hours_left = (self.total - step) * (now - then) / (step - first_step) / 3600
            parts.append(f"{int(hours_left)}:{int(hours_left * 60) % 60:02d}:{int(hours_left * 3600) % 60:02d} left")
        if (price := self.price_per_hour) is not None:
            in_all = "" if hours_left is None else f" of about {(hours + hours_left) * price:,.2f}"
            parts.append(f"cost {hours * price:,.2f}{in_all}")
        return ", ".join(parts)

    def cause(self, status: int) -> str:
        """Returns why the trainer failed, with the worker's exit status, since launchers turn every status into 1."""
        last_words = self.exception or self.last_line or "no output"
        return f"the trainer {describe_status(self.worker_status or status)}: {last_words}"


def _training_loss(line: str) -> float | None:
    """Returns the training loss of one step, if the line gives it.

    A best loss, an evaluation's loss or one term of a sum is ignored, because those may be NaN in a healthy run.
    """
    for found in _LOSS.finditer(line) if "loss" in line.lower() and _OF_A_STEP.search(line) else ():
        is_training = not found["label"] or _TRAINING_LABEL.fullmatch(found["label"])
        if is_training and not _NOT_TRAINING.search(line[: found.start()]):
            return float(found["value"])
    return None


def is_save(line: str) -> bool:
    return line.startswith("saved checkpoint-") or "successfully saved checkpoint" in line


def is_only_progress(line: str) -> bool:
    """True for a progress bar, and for the built-in trainer's line about a step. `Output.summary` stands for both."""
    return "%|" in line[:200] or bool((found := _OUR_STEP.fullmatch(line)) and found[3])
