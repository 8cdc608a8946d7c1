"""Draws the sequences on which a loss is measured. Every part of a text is equally likely to be drawn."""

import logging
import math
import random
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.core import hub
from regraft.core.errors import InputError
from regraft.core.keys import key_of
from regraft.core.storage import json_bytes, read_json, replace_file
from regraft.data.encoding import Encoder
from regraft.data.files import Ledger, files_of
from regraft.data.prepared import Prepared, recorded_validation
from regraft.data.progress import Meter
from regraft.data.records import Record, read_records
from regraft.data.rows import Row, row_of
from regraft.data.settings import TOKEN_CACHE, DataSource
from regraft.data.store import tokenizer_key
from regraft.data.tokenizer import load_tokenizer, template_source
from regraft.run.attempts import read_attempts
from regraft.run.run_file import read_run_settings
from regraft.stages.evaluate.suite import EvalSuite

# A sample is drawn from a pool of this many times its size. Another number would draw other samples from the same
# texts, and so make stored scores incomparable with new ones.
_POOL_SIZE = 100

_drawn = LRUCache[str, list[Row]](16)  # Shared by the models that one command scores outside a run.

log = logging.getLogger(__name__)


def sample_of(sources: list[DataSource], suite: EvalSuite, tokenizer: Any, positions: int | None) -> list[Row]:
    """Returns the sequences to score, which are the same for every model that has the same tokenizer.

    `positions` is the longest sequence that the model can read. With no sources, the sequences come from the share of
    the training data that the trainer holds out.
    """
    if not sources:
        return _sample_of_held_out(suite, tokenizer)
    settings, home = suite.settings, suite.out or suite.root
    length = min(settings.max_length, positions or settings.max_length)
    count = math.ceil(settings.max_tokens / length)
    files = [
        (str(path), path.stat().st_size, path.stat().st_mtime_ns) for source in sources for path in files_of(source)
    ]
    reading = [[source.model_dump() for source in sources], files, suite.fields.text_field, suite.fields.messages_field]
    key = key_of([reading, tokenizer_key(tokenizer), length, count, settings.seed])
    cache = home / TOKEN_CACHE if home and home.is_dir() else None
    stored = cache / f"sample-v1-{key}.json" if cache else None
    if stored and stored.is_file():
        return list(read_json(stored)["rows"])
    if key not in _drawn:
        records = chain.from_iterable(
            read_records(source, suite.fields, Ledger(), streaming=True, sample_seed=settings.seed)
            for source in sources
        )
        pool, total = _pool_of(_sequences(records, tokenizer, length), _POOL_SIZE * count, settings.seed)
        if not pool:
            raise InputError(f"{sources[0].path}: gives no tokens to score. Is it empty?")
        rows = [row_of(tokens) for tokens in random.Random(settings.seed).sample(pool, min(count, len(pool)))]
        if total == len(pool):  # A text this short is quick to read again, so its sample is not cached.
            return rows
        _drawn[key] = rows
    if stored:
        replace_file(stored, json_bytes({"rows": _drawn[key]}))
    return _drawn[key]


def _pool_of(sequences: Iterable[Any], size: int, seed: int) -> tuple[list[Any], int]:
    """Returns a uniform sample of `size` sequences, and how many sequences there were.

    If there are no more than `size`, all are returned in their order.
    """
    chance, pool, total, meter = random.Random(f"pool {seed}"), list[Any](), 0, None
    for total, tokens in enumerate(sequences, 1):
        if total <= size:
            pool.append(tokens.copy())  # A view would keep its whole batch in memory.
            continue
        meter = meter or Meter("reading a long text once, to draw the sample that is scored", "token")
        meter.add(len(tokens))
        if (place := chance.randrange(total)) < size:
            pool[place] = tokens.copy()
    return pool, total


def _sequences(records: Iterable[Record], tokenizer: Any, length: int) -> Iterator[Any]:
    """Yields the records as sequences of `length` tokens, without end-of-text tokens.

    The base and the instruct model end a text with different tokens, so scoring those would be unfair to one.
    """
    packed = np.zeros(0, np.uint32)
    for batch in Encoder(tokenizer, length, mark_ends=False).batches(records):
        packed = np.concatenate([packed, *(ids for piece, ids in batch if not piece.chat)])
        whole = len(packed) - len(packed) % length
        yield from packed[:whole].reshape(-1, length)
        yield from (ids for piece, ids in batch if piece.chat)
        packed = packed[whole:]
    if len(packed) > 1:
        yield packed


def _sample_of_held_out(suite: EvalSuite, tokenizer: Any) -> list[Row]:
    assert suite.root
    tokenizer = _trainers_tokenizer(suite.root) or tokenizer
    attempts = read_attempts(suite.root)
    if attempts[0].from_step if attempts else find_checkpoints(suite.root):
        log.warning(
            "%s was begun by regraft 0.1 or by another trainer, so the text that is held out today may have been "
            "trained on. To measure domain_loss on unseen text, set evaluate.domain",
            suite.root,
        )
    held_out = recorded_validation(suite.fields, tokenizer, suite.root / TOKEN_CACHE)
    if held_out is None:
        held_out = Prepared(suite.fields, tokenizer, (suite.out or suite.root) / TOKEN_CACHE).validation
    if not held_out:
        raise InputError(f"{suite.root}: its held-out share has no tokens to score. Raise data.validation_fraction.")
    count = min(math.ceil(suite.settings.max_tokens / suite.fields.max_length), len(held_out))
    return [held_out[index] for index in random.Random(suite.settings.seed).sample(range(len(held_out)), count)]


def _trainers_tokenizer(root: Path) -> Any:
    """Returns the tokenizer that the run was trained with, if the run's settings name its base.

    Another end-of-text token would move the edges of every sequence, and so put trained text among the held-out text.
    """
    models = read_run_settings(root).get("model") or {}
    chat_source = models.get("instruct") or models.get("residual")
    return models.get("base") and load_tokenizer(
        hub.locate(models["base"], weights=False), template_source(chat_source)
    )
