"""Asks a generator, round after round, until each task has enough or has used up its attempts."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from regraft.core.errors import InputError
from regraft.core.keys import key_of
from regraft.data.passages import Passage
from regraft.data.progress import Meter
from regraft.inference.chat import Reply, Request
from regraft.stages.synthesize.filters import CUT_OFF, DECLINED, REFUSED, THINKING
from regraft.stages.synthesize.generators import Generator
from regraft.stages.synthesize.journal import Page

TRY_ANOTHER_GENERATOR = "Choose a stronger generator, or other prompts"
_ADVICE = {
    THINKING: (
        "The model thinks although it is told not to. Choose one that does not, turn its thinking off in the server or "
        "in synthesize.endpoint.extra_body, or set synthesize.max_new_tokens to some thousands"
    ),
    CUT_OFF: "Raise synthesize.max_new_tokens. If the model thinks before it answers, turn that off",
    REFUSED: "Check synthesize.endpoint, and the server's limit on the length of a request",
    DECLINED: "Choose a generator that will write about these documents",
}
_TASKS_AT_ONCE = 256
_TRIAL_REPLIES = 32  # If none of so many replies is of use, nothing more is asked.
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
    left_out: list[str] = field(default_factory=list)  # The sentences that no generated text covers, with their file.
    refusal: str = ""  # Names the passage, if the server refused a request about it, with what the server said.

    def note_refusal(self, passage: Passage, reply: Reply) -> None:
        if reply.refusal:
            self.refusal = f"{passage.source}, {passage.title} ({reply.refusal})"


class UselessRepliesError(InputError):
    """The generator's replies give nothing, or too little, that is fit to keep."""


def advice_for(dropped: Counter[str], otherwise: str) -> str:
    """Returns what to change, given how many replies were dropped for each cause."""
    return _ADVICE.get(max(dropped, key=dropped.__getitem__, default=""), otherwise)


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

    def flaw_in(self, request: Request, reply: Reply) -> str | None:
        """Returns why a reply suggests that the generator is of no use, or None if it does not."""

    def output(self, page: Page) -> Output:
        """Returns what the replies on the page give, and which requests are still needed."""


Owners = dict[Request, tuple[Task, Page]]  # For each request: its task, and the page that takes its reply.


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
        remaining, meter, finished, is_proven = iter(tasks), None, 0.0, False
        while window := [(task, self.page_of(task)) for task in islice(remaining, _TASKS_AT_ONCE)]:
            outputs, size = [task.output(page) for task, page in window], sum(task.size for task, _ in window)
            while waiting := [place for place, output in enumerate(outputs) if output.missing]:
                owners = {request: window[place] for place in waiting for request in outputs[place].missing}
                left = sum(window[place][0].size - outputs[place].tokens for place in waiting)
                meter = meter or Meter(label, unit, total, done=finished + size - left)
                meter.add(max(finished + size - left - meter.done, 0))
                count = partial(meter.add, (finished + size - meter.done) * _SHARE_OF_A_ROUND / len(owners))
                if is_proven := is_proven or any(output.rows for output in outputs):
                    self._ask(owners, count)
                else:
                    is_proven = self._try_out(owners, count)
                for place in waiting:
                    outputs[place] = window[place][0].output(window[place][1])
            finished += size
            yield from outputs

    def forget_barren(self, tasks: Iterable[Task]) -> int:
        """Forgets the replies of each task that has given nothing, so that they are asked again. Returns how many."""
        pages = ((task, self.page_of(task)) for task in tasks)
        return sum(page.forget(task.attempts()) for task, page in pages if not task.output(page).rows)

    def _ask(self, owners: Owners, count: Callable[[], None]) -> dict[Request, Reply]:
        replies = {}
        # Requests with the same prompt share its work if they are neighbours, and the shortest replies end a round.
        ordered = sorted(owners, key=lambda request: (-request.most_tokens, request.turns))
        for request, reply in self.generator.replies(ordered):
            owners[request][1].add(request, reply)
            replies[request] = reply
            self.asked += 1
            count()
        return replies

    def _try_out(self, owners: Owners, count: Callable[[], None]) -> bool:
        """Asks for a few replies, spread over all tasks, and returns whether any is of use.

        Raises UselessRepliesError if enough have come to tell that none will be. They are then not kept.
        """
        requests = list(owners)
        spread = requests[:: max(len(requests) // _TRIAL_REPLIES, 1)][:_TRIAL_REPLIES]
        replies = self._ask({request: owners[request] for request in spread}, count)
        flaws = Counter(owners[request][0].flaw_in(request, reply) or "" for request, reply in replies.items())
        if flaws[""] or (len(replies) < _TRIAL_REPLIES and flaws.keys() != {THINKING}):
            return bool(flaws[""])
        for request in replies:
            owners[request][1].forget([request])
        causes = "; ".join(f"{cause}: {number}" for cause, number in flaws.most_common())
        said = next((f" The server said: {reply.refusal}." for reply in replies.values() if reply.refusal), "")
        raise UselessRepliesError(
            f"{self.generator.name}: none of its first {len(replies)} replies is of use ({causes}).{said} "
            f"{advice_for(flaws, TRY_ANOTHER_GENERATOR)}."
        )
