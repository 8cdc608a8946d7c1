"""Measures a loaded model's loss on a text. Importing this module imports torch."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from regraft.core.errors import InputError
from regraft.data.rows import Row, collate
from regraft.data.settings import DataSource
from regraft.inference.models import Candidate
from regraft.run.scores import Measure
from regraft.stages.evaluate import intervals
from regraft.stages.evaluate.memory import Memory
from regraft.stages.evaluate.suite import EvalSuite, Half, half_of
from regraft.stages.evaluate.texts import sample_of

_TOKENS_A_BATCH = 1024  # Each token has a row of logits that is as long as the vocabulary.
# Fewer sequences than this give no useful interval, so stretches of this many tokens are resampled in their place.
_FEW_SEQUENCES, _STRETCH = 8, 16


def loss_on(
    candidate: Candidate, memory: Memory, suite: EvalSuite, half: Half | None, sources: list[DataSource]
) -> Measure:
    """Returns the model's mean loss for each token of a sample of the sources. Raises if the loss is not finite."""
    model = candidate.model
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    rows = sample_of(sources, suite, candidate.tokenizer, positions)
    rows = [_half_of_sequence(rows[0], half)] if half and len(rows) == 1 else half_of(rows, half)
    totals: list[tuple[float, int]] = []
    for stretches in memory.results("loss", rows, partial(_stretches, model)):
        whole = sum(loss for loss, _ in stretches), sum(count for _, count in stretches)
        totals += stretches if len(rows) < _FEW_SEQUENCES else [whole]
    if not all(math.isfinite(loss) for loss, _ in totals):
        raise InputError(f"{candidate.name}: its loss is NaN or infinite. The model is broken: do not use it.")
    return intervals.mean_loss(totals, suite.settings.seed)


def _stretches(model: Any, rows: list[Row]) -> Iterator[list[tuple[float, int]]]:
    """Yields, for each sequence, the summed loss and the number of tokens of each of its stretches."""
    size = max(_TOKENS_A_BATCH // max(len(row["input_ids"]) for row in rows), 1)
    for start in range(0, len(rows), size):
        batch = collate(rows[start : start + size])
        logits = model(input_ids=batch["input_ids"].to(model.device), use_cache=False).logits
        for predicted, labels in zip(logits, batch["labels"].to(model.device), strict=True):
            losses = torch.nn.functional.cross_entropy(predicted[:-1].float(), labels[1:], reduction="none")
            stretches = torch.split(losses[labels[1:] >= 0].cpu(), _STRETCH)
            yield [(stretch.sum().item(), len(stretch)) for stretch in stretches]


def _half_of_sequence(row: Row, half: Half) -> Row:
    """Returns a token sequence in which only every other stretch is scored.

    That lets a single sequence serve both halves of the tests.
    """
    has_loss = row["scored"] or [1] * len(row["input_ids"])
    places = [place for place, is_scored in enumerate(has_loss) if is_scored and place]
    if len(places) < 2:
        raise InputError(
            "a text of the evaluation is too short to be split in two halves. "
            "Give a longer one as evaluate.domain or evaluate.general."
        )
    chosen = set(half_of(places, half, min(_STRETCH, len(places) // 2)))
    return {**row, "scored": [place in chosen for place in range(len(row["input_ids"]))]}
