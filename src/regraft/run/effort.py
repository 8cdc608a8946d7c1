"""How a stage describes its work before the run, in terms that do not depend on the machine."""

from collections.abc import Sequence
from typing import NamedTuple


class JobSize(NamedTuple):
    """The amounts that the stages' work grows with. One that is not known is 0."""

    source_tokens: int = 0
    documents: int = 0
    replay_tokens: int = 0  # How many the base model would write to fill the replay's share of an epoch.
    grafts: int = 0  # With the tuned model.


class ModelWork(NamedTuple):
    """What a stage does with a model that runs on this machine."""

    device: str  # As the config has it, such as auto.
    loads: float
    read: float  # The tokens of prompts and of scored texts.
    written: float
    steps: float  # The passes that each write one token of every reply in a batch.
    model: str | None = None  # None stands for any model of the base's size.
    is_in_fastest_dtype: bool = False


class EndpointWork(NamedTuple):
    """What a stage asks of a server."""

    requests: int
    tokens_in: int
    tokens_out: int
    concurrency: int
    cost: float | None  # None unless the config gives a price.


class Effort(NamedTuple):
    """A stage's work in the whole run."""

    local: Sequence[ModelWork] = ()
    endpoint: EndpointWork | None = None
    processes: int = 0  # How many child processes it starts, each of which imports torch.
    most_seconds: float | None = None  # A limit that the user has set on the models' work.
    is_known: bool = True
