"""The `data` section of a config."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from regraft.core.settings import DataPath, Settings

# These paths are relative to ROOT.
TOKEN_CACHE = ".regraft/tokens"
SYNTHETIC = "synthetic"
TEXTS, QUESTIONS, REPLAY, PASSAGES = (
    f"{SYNTHETIC}/{name}.jsonl" for name in ("texts", "questions", "replay", "passages")
)


class DataSource(Settings):
    """One source of data, and how it is read."""

    path: DataPath
    """A file of [records, text or a document](data.md); a folder or a glob of them; or a hub data set."""
    weight: float | None = Field(None, gt=0)
    """The source's share of the tokens, relative to the other weights. An epoch is one pass over the first source."""
    name: str | None = None
    """A hub data set's configuration."""
    split: str = "train"
    """The split to read from a hub data set, or from a folder whose files are named after their splits."""
    text_field: str | None = None
    """Overrides `data.text_field` for this source."""
    encoding: str | None = None
    """The encoding of the source's text, CSV and JSON files, such as `cp1252`. Left out: UTF-8, UTF-16 or UTF-32."""
    collection: str | None = None
    """What the documents are about, such as a product's name. It starts each [passage's title](data.md#passages)."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError(
                f"{name} is not the name of an encoding. Windows in Western languages writes cp1252"
            ) from None
        return name


def _as_sources(given: Any) -> Any:
    listed = given if isinstance(given, list) else [given]
    return [entry if isinstance(entry, dict | DataSource) else {"path": entry} for entry in listed]


Sources = Annotated[
    list[DataSource], BeforeValidator(_as_sources, json_schema_input_type=str | DataSource | list[str | DataSource])
]


class Replay(Settings):
    """General text that is mixed into the training data, so that the model forgets less."""

    share: float = Field(gt=0, lt=1)
    """The share of all training tokens that is replay."""
    corpus: DataSource | None = None
    """Your general text, with the keys of `data.train`. Left out: the base model writes it."""
    most_tokens: int | None = Field(None, ge=1)
    """The most tokens that the base model writes; they are repeated to fill the share. Left out: no limit."""

    @model_validator(mode="before")
    @classmethod
    def _share_alone(cls, given: Any) -> Any:
        return {"share": given} if isinstance(given, float | int | str) else given

    @field_validator("corpus", mode="before")
    @classmethod
    def _path_alone(cls, given: Any) -> Any:
        return given if given is None or isinstance(given, dict | DataSource) else {"path": given}

    def tokens_beside(self, others: int) -> float:
        """Returns how many tokens of replay go with `others` tokens of other training data."""
        return others * self.share / (1 - self.share)


class Written(Settings):
    """The generated files that a run trains on. A field is None if the run has no such file."""

    texts: DataSource | None = None
    replay: DataSource | None = None


class DataSettings(Settings):
    train: Sources
    """One source, or a list of them. Text is packed; conversations are trained on the assistant's turns."""
    validation: Sources = []
    """Held-out sources, with the same keys, for `eval_loss`."""
    validation_fraction: float = Field(0, ge=0, lt=1)
    """The share of the first training source to hold out in place of `validation`, in whole documents."""
    replay: Annotated[
        Replay | None,
        BeforeValidator(lambda given: None if given == 0 else given, json_schema_input_type=float | Replay | None),
    ] = None
    """Mix in general text, against forgetting. A number, such as 0.35, is its `share`."""
    deduplicate: bool | Literal["exact"] = False
    """Drop copies and near copies of training, validation and evaluation documents. exact: only exact copies."""
    isolate_documents: bool = True
    """Keep documents that share a sequence from attending to each other, where the model supports that."""
    max_length: int = Field(2048, ge=2)
    """The number of tokens in a sequence."""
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
