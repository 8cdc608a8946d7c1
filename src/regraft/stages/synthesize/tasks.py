"""Asks a generator, round after round, until each task has enough or has used up its attempts."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from regraft.core.keys import key_of
from regraft.data.progress import Meter
from regraft.inference.chat import Request
from regraft.stages.synthesize.generators import Generator
from regraft.stages.synthesize.journal import Page

_TASKS_AT_ONCE = 256
# Only at the end of a round is it known which replies are kept. Until then, progress takes a round to do this share of
# the work that was left.
_SHARE_OF_A_ROUND = 0.5


@dataclass
class Output:
    """What a task has produced so far.

    It depends only on the stored replies, so a run that was killed and started again ends with the same output.
    """

    rows: list[dict[str, Any]] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    tokens: int = 0
    missing: list[Request] = field(default_factory=list)  # The requests to send next: about as many as will be enough.


class Task(Protocol):
    """A piece of writing that takes several requests, such as all the texts about one passage."""

    @property
    def subject(self) -> object:
        """The facts that name the task's page in the journal."""

    @property
    def size(self) -> int:
        """The task's part of the work, for showing progress: the tokens that it is to write, or else 1."""

    def attempts(self) -> Iterable[Request]:
        """Returns every request that the task could ever send."""

    def output(self, page: Page) -> Output:
        """Returns what the replies on the page give, and which requests are still needed."""


def seed_of(*facts: object) -> int:
    """Returns a seed that depends only on the facts."""
    return int(key_of(facts), 16) % 2**31


@dataclass
class Asker:
    """Sends the tasks' requests to a generator, and stores each reply in the journal."""

    generator: Generator
    root: Path
    earlier: Sequence[Path]
    asked: int = 0

    def page_of(self, task: Task) -> Page:
        return Page(self.root, self.earlier, self.generator.name, task.subject)

    def outputs(self, tasks: Iterable[Task], label: str, unit: str, total: int) -> Iterator[Output]:
        """Yields each task's finished output, in the order of `tasks`. Their sizes add up to `total` of `unit`."""
        remaining, meter, finished = iter(tasks), None, 0.0
        while window := [(task, self.page_of(task)) for task in islice(remaining, _TASKS_AT_ONCE)]:
            outputs, size = [task.output(page) for task, page in window], sum(task.size for task, _ in window)
            while waiting := [place for place, output in enumerate(outputs) if output.missing]:
                pages = {request: window[place][1] for place in waiting for request in outputs[place].missing}
                left = sum(window[place][0].size - outputs[place].tokens for place in waiting)
                meter = meter or Meter(label, unit, total, done=finished + size - left)
                meter.add(max(finished + size - left - meter.done, 0))
                step = (finished + size - meter.done) * _SHARE_OF_A_ROUND / len(pages)
                for request, reply in self.generator.replies(list(pages)):
                    pages[request].add(request, reply)
                    self.asked += 1
                    meter.add(step)
                for place in waiting:
                    outputs[place] = window[place][0].output(window[place][1])
            finished += size
            yield from outputs
