"""The `synthesize` section of a config."""

from functools import cached_property
from typing import Any, Self

from pydantic import Field, model_validator

from regraft.core.settings import PathOrHubId, Settings
from regraft.data.passages import PASSAGE_CHARACTERS
from regraft.inference.endpoint import Endpoint
from regraft.stages.synthesize.prompts import DEFAULT_PROMPTS, LOCAL_PROMPTS, QUESTION_PROMPT, SERVED_PROMPTS, Prompt

USUAL_TIMES = 30
_FRAGMENT_SHARE = 0.25


class SynthesizeSettings(Settings):
    times: float | None = Field(None, ge=0)
    """The budget, as a multiple of the documents' tokens. Left out: 30. With 0, only the questions are written."""
    tokens: int | None = Field(None, gt=0)
    """The budget in tokens, in place of `times`. Each passage gets its share."""
    min_tokens: int = Field(0, ge=0)
    """The least budget that `times` gives. A few short notes need more than their share, to make enough steps."""
    model: PathOrHubId | None = None
    """The generator, which runs on this machine. Left out: `model.instruct`."""
    endpoint: Endpoint | None = None
    """A server that runs the generator, in place of `model`."""
    prompts: list[Prompt] = Field(DEFAULT_PROMPTS, min_length=1, validate_default=True)
    """The prompts, which are used in turn. Each is a text, or has these keys. Left out: built-in ones."""
    question_prompt: Prompt = Field(QUESTION_PROMPT, validate_default=True)
    """The prompt for the questions of `knowledge`, with the same keys. A reply is a question and its short answer."""
    passage_characters: int = Field(PASSAGE_CHARACTERS, ge=50, le=100_000)
    """The most characters in a passage."""
    min_overlap: float = Field(0.5, ge=0, le=1)
    """The share of a text's longer words that must occur in its passage. Lower it for a strong generator."""
    temperature: float = Field(1.0, ge=0, le=2)
    """A higher temperature gives more varied texts, and more texts that are dropped."""
    max_new_tokens: int | None = Field(None, ge=1)
    """The most tokens in a reply. Left out: twice its source's, plus 32. A model that reasons needs more."""
    seed: int = 0
    """The seed from which each request's own seed is derived."""
    batch_size: int = Field(64, ge=1)
    """How many replies a local model writes at once. It is halved if memory runs out."""
    device: str = "auto"
    """Where a local model runs: a torch device, or auto for idle GPUs. With no GPU, the CPU."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.tokens and self.times is not None:
            raise ValueError("set one budget: `times` or `tokens`")
        if self.model and self.endpoint:
            raise ValueError("set one generator: `model`, which runs here, or `endpoint`")
        if self.question_prompt.asks_for_a_list:
            raise ValueError("`question_prompt` asks for one question, so it takes {sentence} or {passage}")
        if self.question_prompt.quotes_answer:
            raise ValueError("`question_prompt` needs a short answer from the generator. Remove `quotes_answer`")
        return self

    @cached_property
    def prompts_in_force(self) -> list[Prompt]:
        """The user's prompts, or else the built-in ones for this kind of generator."""
        if self.prompts != list(map(Prompt.model_validate, DEFAULT_PROMPTS)):
            return self.prompts
        return list(map(Prompt.model_validate, SERVED_PROMPTS if self.endpoint else LOCAL_PROMPTS))

    @cached_property
    def fragment_share(self) -> float:
        """The share of the texts' tokens that no generator writes. Such texts go with those that quote their answer."""
        return _FRAGMENT_SHARE if any(prompt.quotes_answer for prompt in self.prompts_in_force) else 0

    @property
    def writes_texts(self) -> bool:
        return self.times != 0

    def times_of(self, source_tokens: int) -> float:
        """Returns the budget as a multiple of the documents' tokens."""
        if self.tokens:
            return self.tokens / source_tokens
        times = USUAL_TIMES if self.times is None else self.times
        return times and max(times, self.min_tokens / max(source_tokens, 1))

    def what_decides_the_texts(self) -> dict[str, Any]:
        """Returns the settings that change which texts are written, for the run's fingerprint."""
        chosen = self.model_dump(exclude_defaults=True, exclude={"endpoint", "batch_size", "device"})
        return chosen | ({"endpoint": self.endpoint.model} if self.endpoint else {})
