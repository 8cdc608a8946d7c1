"""The `evaluate` section of a config."""

from pydantic import Field

from regraft.core.settings import LocalPath, Settings
from regraft.data.settings import Sources


class Gate(Settings):
    """The scores that a graft must reach to pass."""

    min: dict[str, float] = {}
    """The lowest allowed value of each metric that is named."""
    max: dict[str, float] = {}
    """The highest allowed value of each metric that is named."""
    min_of_instruct: dict[str, float] = {}
    """The lowest allowed value, as a multiple of the instruct model's value."""
    max_of_instruct: dict[str, float] = {}
    """The highest allowed value, as a multiple of the instruct model's value."""

    @property
    def metrics(self) -> list[str]:
        """The names of the metrics that the gate sets a limit on."""
        return [name for limits in self.model_dump().values() for name in limits]


class KnowledgeSettings(Settings):
    documents: Sources = []
    """The documents that the questions are about, with the keys of `data.train`. Left out: the training data."""
    written: int = Field(100, ge=1, le=10_000)
    """The most questions that the generator writes, if `evaluate.questions` gives none."""
    retrieved: int = Field(3, ge=1, le=20)
    """The most passages that the search shows a model, for `open_book`."""


class EvaluateSettings(Settings):
    domain: Sources = []
    """Held-out domain text, with the keys of `data.train`. Left out: the run's validation data."""
    general: Sources = []
    """General text, to measure forgetting. Left out: a short built-in text."""
    questions: LocalPath | None = None
    """[Your questions](evaluation.md#your-questions), each with its right answers: JSONL, CSV or a workbook."""
    knowledge: KnowledgeSettings | None = None
    """If present, ask about the documents. `synthesize` turns it on, as does naming a metric such as `knowledge`."""
    tasks: list[str] = []
    """lm-evaluation-harness tasks. Needs the `harness` extra."""
    tasks_path: LocalPath | None = None
    """A folder with tasks of your own."""
    tasks_chat_template: bool = False
    """Put the harness's tasks through the chat template, with their examples as earlier turns."""
    quick: bool = False
    """Score on less: 20 prompts, questions and examples of a task, 32 new tokens, and 1,024 tokens of each text."""
    max_tokens: int = Field(8192, ge=2)
    """How many tokens of each text are scored."""
    max_length: int = Field(256, ge=2)
    """The number of tokens in a scored sequence."""
    max_new_tokens: int = Field(64, ge=1)
    """The most tokens in a reply."""
    batch_size: int = Field(64, ge=1)
    """How many replies are generated at once. It is halved if memory runs out."""
    seed: int = 0
    """The seed for the sample of each text, and for the confidence intervals."""
    device: str = "auto"
    """A torch device, or auto: as many GPUs as the model needs, once the trainer has left them. With none, the CPU."""
    trust_remote_code: bool = False
    """Run the model's own code."""
    best_by: str | None = None
    """The metric that picks ROOT/best. Left out: `questions`, `knowledge` or `domain_loss`, among models that chat."""
    gate: Gate | None = None
    """The least that a graft must score. Left out: [only a broken graft fails](evaluation.md#the-gate)."""
