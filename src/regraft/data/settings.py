"""The `data` section of a config."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from regraft.core.settings import DataPath, Settings

# Under ROOT.
TOKEN_CACHE = ".regraft/tokens"
SYNTHETIC = "synthetic"
TEXTS, QUESTIONS, REPLAY = (f"{SYNTHETIC}/{name}.jsonl" for name in ("texts", "questions", "replay"))


class DataSource(Settings):
    path: DataPath
    """A file of [records, text or a document](data.md); a folder or a glob of them; or a hub data set."""
    weight: float | None = Field(None, gt=0)
    """Its share of the tokens, against the other sources' weights. An epoch is one pass over the first source."""
    name: str | None = None
    """A hub data set's configuration."""
    split: str = "train"
    """The split of a hub data set, or of a folder whose files are named after theirs."""
    text_field: str | None = None
    """In place of `data.text_field`."""
    encoding: str | None = None
    """Of its text, CSV and JSON files, such as `cp1252`. Left out: UTF-8, UTF-16 or UTF-32."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError(f"{name} is no encoding. Western Windows writes cp1252") from None
        return name


def _as_sources(given: Any) -> Any:
    listed = given if isinstance(given, list) else [given]
    return [each if isinstance(each, dict | DataSource) else {"path": each} for each in listed]


Sources = Annotated[
    list[DataSource], BeforeValidator(_as_sources, json_schema_input_type=str | DataSource | list[str | DataSource])
]


class Replay(Settings):
    share: float = Field(gt=0, lt=1)
    """Of all training tokens."""
    corpus: DataSource | None = None
    """Your general text, with the keys of `data.train`. Left out: the base model writes it."""
    most_tokens: int = Field(2_000_000, ge=1)
    """The most that the base model writes. Beyond that, its text is repeated."""

    @model_validator(mode="before")
    @classmethod
    def _share_alone(cls, given: Any) -> Any:
        return {"share": given} if isinstance(given, float | int | str) else given

    @field_validator("corpus", mode="before")
    @classmethod
    def _path_alone(cls, given: Any) -> Any:
        return given if given is None or isinstance(given, dict | DataSource) else {"path": given}

    def tokens_beside(self, others: int) -> float:
        return others * self.share / (1 - self.share)


class Written(Settings):
    """The files that models have written for a run, where it has them."""

    texts: DataSource | None = None
    replay: DataSource | None = None


class DataSettings(Settings):
    train: Sources
    """One source, or a list of them. Text is packed; conversations are trained on the assistant's turns."""
    validation: Sources = []
    """Held-out sources, with the same keys, for `eval_loss`."""
    validation_fraction: float = Field(0, ge=0, lt=1)
    """Or hold out this share of the first training source, in whole documents, with their copies."""
    replay: Annotated[
        Replay | None,
        BeforeValidator(lambda given: None if given == 0 else given, json_schema_input_type=float | Replay | None),
    ] = None
    """Mix in general text, against forgetting. A number, such as 0.35, is its `share`."""
    deduplicate: bool | Literal["exact"] = False
    """Drop the copies and near copies of training, validation and evaluation documents. exact: only the copies."""
    isolate_documents: bool = True
    """Documents that are packed into one sequence do not attend to each other, where the model supports that."""
    max_length: int = Field(2048, ge=2)
    """Tokens in a sequence."""
    text_field: str = "text"
    """The field of a record that holds its text."""
    messages_field: str = "messages"
    """The field of a record that holds its conversation."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.train:
            raise ValueError("`train` needs a source")
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("give every training source a weight, or none")
        if self.validation and self.validation_fraction:
            raise ValueError("set `validation` or `validation_fraction`, not both")
        return self
