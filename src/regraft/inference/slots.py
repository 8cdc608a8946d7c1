"""Runs a model on many sequences at once, which may begin and end at any step. Importing this module imports torch.

Each sequence has a slot in a key-value cache that regraft keeps itself, through transformers' interface for attention
functions. That saves three costs of transformers' own cache: no token is padding, the cache is not copied at each step,
and a prompt's start is not computed again if some slot already holds it.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
import transformers

from regraft.core.hardware.cpu import return_freed_memory

_ATTENTION = "regraft_slots"
_GROWTH = 32  # The cache grows by this many positions at a time. It shrinks when twice as many are unused.
# Options of transformers' attention functions that change the result, and that `Slots` does not compute.
_UNSUPPORTED = ("sliding_window", "softcap", "s_aux", "position_bias")
_ROUNDING = 0.1  # Two ways to compute the same logits in bfloat16 differ by less than this share of their spread.

Tokens = tuple[int, ...]


class _Arrival(NamedTuple):
    """A prompt that takes a slot in this step."""

    slot: int
    source: int  # The slot from which the prompt's first tokens are copied.
    copied: int
    length: int
    own: slice  # Where its other tokens are among this step's tokens.


class Slots:
    """The sequences that a model is continuing. They are always in the first slots, with no gap."""

    def __init__(self, model: Any, size: int) -> None:
        self._model, self._size = model, size
        self._lengths: list[int] = []  # By slot in use.
        self._prompts: list[Tokens] = [()] * size  # By slot, also for a slot that is no longer in use.
        self._caches: dict[Any, list[torch.Tensor]] = {}  # By attention module: keys and values, by slot and head.
        self._arrivals: list[_Arrival] = []
        self._width = 0  # How many positions a slot has.
        # By slot, for this step: the place of its newest token among the step's tokens, that token's position, and
        # which positions lie beyond it.
        self._newest = self._positions = self._unseen = torch.zeros(0)

    def advance(self, tokens: Sequence[int], prompts: Iterator[Tokens], most_read: int) -> torch.Tensor | None:
        """Adds one token to each sequence, and starts a sequence for each free slot, in one run of the model.

        It takes no more from `prompts` once `most_read` of their tokens are to be computed. Returns the logits for
        each sequence's next token, or None if there is no sequence left.
        """
        ids, positions, last = list(tokens), self._lengths, list(range(len(tokens)))
        self._lengths, self._arrivals = [length + 1 for length in positions], []
        while len(last) < self._size and len(ids) - len(tokens) < most_read and (prompt := next(prompts, None)):
            # The last token is always computed, because its logits are needed.
            shares = [_common_length(prompt[:-1], held) for held in self._prompts]
            copied = max(shares)
            own = slice(len(ids), len(ids) + len(prompt) - copied)
            self._arrivals.append(_Arrival(len(last), shares.index(copied), copied, len(prompt), own))
            self._prompts[len(last)] = prompt
            self._lengths.append(len(prompt))
            ids += prompt[copied:]
            positions += range(copied, len(prompt))
            last.append(len(ids) - 1)
        if not ids:
            return None
        if not 0 <= self._width - (longest := max(self._lengths)) < 2 * _GROWTH:
            self._resize(_GROWTH * math.ceil(longest / _GROWTH))
        as_tensor = partial(torch.tensor, device=self._model.device)
        self._newest, self._positions = as_tensor(last), as_tensor(self._lengths) - 1
        self._unseen = torch.arange(self._width, device=self._model.device) > self._positions.view(-1, 1, 1, 1)
        with _attending_by_slots(self._model):
            output = self._model(
                as_tensor([ids]),
                position_ids=as_tensor([positions]),
                logits_to_keep=torch.tensor(last),
                use_cache=False,
                slots=self,
            )
        logits: torch.Tensor = output.logits[0]
        return logits

    def end(self, slot: int) -> None:
        """Ends the sequence in a slot. The last sequence moves into that slot."""
        last, length = len(self._lengths) - 1, self._lengths.pop()
        if slot != last:
            self._lengths[slot], self._prompts[slot] = length, self._prompts[last]
            for cache in (cache for pair in self._caches.values() for cache in pair):
                cache[slot, :, :length] = cache[last, :, :length]

    def attend(self, module: Any, queries: Any, keys: Any, values: Any, scale: float | None) -> torch.Tensor:
        """Stores one layer's new keys and values, and returns the attention's output for each new token.

        All tensors are indexed by token, head and feature.
        """
        if module not in self._caches:
            self._caches[module] = [
                new.new_zeros(self._size, new.shape[1], self._width, new.shape[2]) for new in (keys, values)
            ]
        caches, device, count = self._caches[module], queries.device, len(self._lengths)
        newest, slots = self._newest.to(device), torch.arange(count, device=device)
        for cache, new in zip(caches, (keys, values), strict=True):
            for slot, source, copied, length, own in self._arrivals:
                if source != slot:
                    cache[slot, :, :copied] = cache[source, :, :copied]
                cache[slot, :, copied:length] = new[own].transpose(0, 1)
            cache[slots, :, self._positions.to(device)] = new[newest]
        # The query heads that share a key head are passed as positions of one head, so each key is read only once.
        grouped, unseen = queries.unflatten(1, (keys.shape[1], -1)), self._unseen.to(device)
        outputs = grouped.new_empty(*grouped.shape[:3], values.shape[2])
        outputs[newest] = _attention_of_few(grouped[newest], caches[0][:count], caches[1][:count], unseen, scale)
        for slot, _, copied, length, own in self._arrivals:
            if length - copied > 1:
                seen = [cache[slot : slot + 1, :, :length] for cache in caches]
                outputs[own] = _attention_of_prompt(grouped[own], seen[0], seen[1], scale)
        return torch.flatten(outputs, 1, 2)

    def _resize(self, width: int) -> None:
        for caches in self._caches.values():
            caches[:] = [torch.nn.functional.pad(cache, (0, 0, 0, width - self._width)) for cache in caches]
        self._width, self._prompts = width, [prompt[:width] for prompt in self._prompts]
        if self._caches and self._model.device.type == "cpu":
            return_freed_memory()


def _common_length(first: Tokens, second: Tokens) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))


_attention = torch.nn.functional.scaled_dot_product_attention


def _attention_of_few(queries: Any, keys: Any, values: Any, unseen: Any, scale: float | None) -> Any:
    """Returns the attention's output for a few queries a head."""
    if queries.device.type != "cpu" or queries.dtype != torch.bfloat16:
        return _attention(queries, keys, values, ~unseen, scale=scale)
    # Here torch's fused attention takes over twice as long as its parts.
    scores = (queries @ keys.mT).float().mul_(scale or queries.shape[-1] ** -0.5).masked_fill_(unseen, -math.inf)
    return scores.softmax(-1).to(values.dtype) @ values


def _attention_of_prompt(queries: Any, keys: Any, values: Any, scale: float | None) -> Any:
    """Returns the attention's output for the last tokens of a sequence. `queries` are by token, key head and group."""
    count, _, group, _ = queries.shape
    sees = torch.ones(count, keys.shape[2], dtype=torch.bool, device=keys.device).tril(keys.shape[2] - count)
    by_head = queries.transpose(0, 1).flatten(1, 2)[None]
    output = _attention(by_head, keys, values, sees.repeat_interleave(group, 0), scale=scale)
    return torch.unflatten(output[0], 1, (count, group)).transpose(0, 1)


def _attend(module: Any, query: Any, key: Any, value: Any, _mask: Any, **options: Any) -> tuple[torch.Tensor, None]:
    """The attention function that transformers calls in each layer, with a batch of one."""
    if any(options.get(name) is not None for name in _UNSUPPORTED):
        raise NotImplementedError
    parts = (part[0].transpose(0, 1) for part in (query, key, value))
    return options["slots"].attend(module, *parts, options.get("scaling"))[None], None


transformers.AttentionInterface.register(_ATTENTION, _attend)


@contextmanager
def _attending_by_slots(model: Any) -> Iterator[None]:
    config = model.config.get_text_config()
    usual, config._attn_implementation = config._attn_implementation, _ATTENTION
    try:
        yield
    finally:
        config._attn_implementation = usual


@torch.inference_mode()
def runs_in_slots(model: Any) -> bool:
    """True if `Slots` computes what the model does by itself.

    That needs plain attention over all earlier tokens in every layer. A config does not show all that an architecture
    does besides, such as a recurrent state, so the two are also compared on a few tokens.
    """
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or (["sliding"] if getattr(config, "sliding_window", None) else [])
    if not set(kinds) <= {"full_attention"}:
        return False
    # A vocabulary often starts with special tokens that were hardly trained, and their logits round worse than others.
    middle = config.vocab_size // 2
    first, second = (tuple(middle + offset for offset in offsets) for offsets in ((0, 1, 2, 3), (0, 1, 4, 5)))
    expected = model(torch.tensor([first, second], device=model.device), use_cache=False).logits[:, -1].float()
    slots = Slots(model, 2)
    try:
        slots.advance([], iter([first[:-1]]), len(first))
        found = slots.advance(first[-1:], iter([second]), len(second))
        spread = (expected - expected.mean(-1, keepdim=True)).norm()
        return bool((found - expected).norm() <= _ROUNDING * spread)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # An architecture that does not use the interface in the usual way can fail in any way.
        return False
