"""The `synthesize` section of a config."""

from typing import Any, Self

from pydantic import Field, model_validator

from regraft.core.settings import PathOrHubId, Settings
from regraft.data.passages import PASSAGE_CHARACTERS
from regraft.inference.endpoint import Endpoint
from regraft.stages.synthesize.prompts import QUESTION_PROMPT, USUAL_PROMPTS, Prompt

USUAL_TIMES = 30


class SynthesizeSettings(Settings):
    times: float | None = Field(None, ge=0)
    """The budget, as a multiple of the documents' tokens. Left out: 30. 0 writes only the questions."""
    tokens: int | None = Field(None, gt=0)
    """Or the budget in tokens. Each passage gets its share."""
    model: PathOrHubId | None = None
    """The generator, which runs here. Left out: `model.instruct`."""
    endpoint: Endpoint | None = None
    """Or a server that runs it."""
    prompts: list[Prompt] = Field(USUAL_PROMPTS, min_length=1, validate_default=True)
    """They take turns. Each is a text, or a section with these keys."""
    question_prompt: Prompt = Field(QUESTION_PROMPT, validate_default=True)
    """For the questions of `knowledge`, with the same keys. A reply is a question, and then its short answer."""
    passage_characters: int = Field(PASSAGE_CHARACTERS, ge=50, le=100_000)
    """The longest passage."""
    min_overlap: float = Field(0.5, ge=0, le=1)
    """The share of a text's longer words that must stand in its passage. Lower it for a strong generator."""
    temperature: float = Field(1.0, ge=0, le=2)
    """Higher gives more varied texts, and more that are dropped."""
    max_new_tokens: int | None = Field(None, ge=1)
    """The longest reply. Left out: twice the text that it is about, and 32. A model that reasons needs more."""
    seed: int = 0
    """Each request's seed follows from it."""
    batch_size: int = Field(64, ge=1)
    """Replies that a local model writes at once."""
    device: str = "auto"
    """For a local model. auto: a GPU that nothing uses, else the CPU. Or a torch device."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.tokens and self.times is not None:
            raise ValueError("set one budget: `times` or `tokens`")
        if self.model and self.endpoint:
            raise ValueError("set one generator: `model`, which runs here, or `endpoint`")
        return self

    @property
    def writes_texts(self) -> bool:
        return self.times != 0

    def times_of(self, source_tokens: int) -> float:
        return self.tokens / source_tokens if self.tokens else USUAL_TIMES if self.times is None else self.times

    def what_decides_the_texts(self) -> dict[str, Any]:
        chosen = self.model_dump(exclude_defaults=True, exclude={"endpoint", "batch_size", "device"})
        return chosen | ({"endpoint": self.endpoint.model} if self.endpoint else {})
