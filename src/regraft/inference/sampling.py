"""Samples replies in batches. Unlike `generate`, it reads each prompt once, and gives each reply its own seed."""

import functools
import inspect
import random
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import torch

_COMPACT_AT = 0.85  # Taking finished rows out copies the cache, so it waits until there are several.
_SPELLING_BONUS = 5.0  # To a logit.


class Draw(NamedTuple):
    prompt: tuple[int, ...]
    seed: int
    most_tokens: int
    temperature: float
    min_p: float  # No token is drawn that is less likely than this share of the likeliest.
    names: Collection[tuple[int, ...]] = ()  # Once one is begun, it is likely to be spelled to its end.


def can_sample(model: Any) -> bool:
    """Whether it has a cache of keys and values, and takes each token's position."""
    return {_cache_name(model), "position_ids", "logits_to_keep"} <= _arguments_of(model.__class__)


def _cache_name(model: Any) -> str:
    """transformers renamed it within version 5."""
    return "cache" if "cache" in _arguments_of(model.__class__) else "past_key_values"


@functools.cache
def _arguments_of(architecture: Any) -> frozenset[str]:
    return frozenset(inspect.signature(architecture.forward).parameters)


def has_only_full_attention(model: Any) -> bool:
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ["sliding"] * bool(getattr(config, "sliding_window", None))
    return set(kinds) <= {"full_attention"} and not getattr(model, "_is_stateful", False)


@torch.inference_mode()
def sample(model: Any, draws: Sequence[Draw], stop_ids: Collection[int]) -> Iterator[tuple[int, list[int], bool]]:
    """As each ends: its place in `draws`, its tokens, and whether it stopped by itself."""
    prompts = list(dict.fromkeys(each.prompt for each in draws))
    logits, cache, mask = _read(model, prompts)
    chances, replies = [random.Random(each.seed) for each in draws], [list[int]() for _ in draws]
    rows, going = list(range(len(draws))), set(range(len(draws)))
    chosen = torch.tensor([prompts.index(each.prompt) for each in draws], device=model.device)
    cache.reorder_cache(chosen)
    logits, mask = logits[chosen], mask[chosen]
    while True:
        for place, row in enumerate(rows):
            for token in _continuations(replies[row], draws[row].names):
                logits[place, token] += _SPELLING_BONUS
        tokens = _pick(logits, [draws[row] for row in rows], [chances[row].random() for row in rows])
        for row, token in zip(rows, tokens.tolist(), strict=True):
            if row in going:
                replies[row] += [token] * (token not in stop_ids)
                if token in stop_ids or len(replies[row]) >= draws[row].most_tokens:
                    going.remove(row)
                    yield row, replies[row], token in stop_ids
        if not going:
            return
        if len(going) <= _COMPACT_AT * len(rows):
            chosen = torch.tensor([place for place, row in enumerate(rows) if row in going], device=model.device)
            cache.reorder_cache(chosen)
            rows, tokens, mask = [row for row in rows if row in going], tokens[chosen], mask[chosen]
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        logits, _ = _forward(model, tokens[:, None], mask, cache)


def _continuations(reply: list[int], names: Collection[tuple[int, ...]]) -> set[int]:
    return {name[end] for name in names for end in range(1, len(name)) if tuple(reply[-end:]) == name[:end]}


def _read(model: Any, prompts: Sequence[tuple[int, ...]]) -> tuple[Any, Any, Any]:
    """The logits after each prompt, the cache and the mask. What all prompts start with is read once."""
    # Padding then lies in the middle, where only full attention skips it.
    same = takewhile(lambda tokens: len(set(tokens)) == 1, zip(*(each[:-1] for each in prompts), strict=False))
    shared = len(list(same)) if has_only_full_attention(model) else 0
    width, cache = max(map(len, prompts)), None
    mask = torch.tensor([[1] * shared + [0] * (width - len(each)) + [1] * (len(each) - shared) for each in prompts])
    ids = torch.zeros_like(mask).masked_scatter(
        mask.bool(), torch.tensor([token for each in prompts for token in each])
    )
    ids, mask = ids.to(model.device), mask.to(model.device)
    if shared:
        _, cache = _forward(model, ids[:1, :shared], mask[:1, :shared], None)
        cache.reorder_cache(ids.new_zeros(len(prompts)))
    return *_forward(model, ids[:, shared:], mask, cache), mask


def _forward(model: Any, ids: Any, mask: Any, cache: Any) -> tuple[Any, Any]:
    """The last logits, and the cache."""
    positions, name = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :], _cache_name(model)
    output = model(ids, attention_mask=mask, position_ids=positions, use_cache=True, logits_to_keep=1, **{name: cache})
    return output.logits[:, -1], getattr(output, name)


def _pick(logits: Any, draws: Sequence[Draw], chances: list[float]) -> Any:
    if not any(each.temperature for each in draws):
        return logits.argmax(-1)
    logits = logits.float()
    settings = [(max(each.temperature, 1e-6), each.min_p, chance) for each, chance in zip(draws, chances, strict=True)]
    temperature, min_p, chance = logits.new_tensor(settings).T[:, :, None]
    odds = ((logits - logits.amax(-1, keepdim=True)) / temperature).exp()
    sums = (odds * (odds >= min_p)).cumsum(-1)
    return torch.searchsorted(sums, chance * sums[:, -1:])[:, 0].clamp(max=sums.shape[1] - 1)


def generate(model: Any, draws: Sequence[Draw], stop_ids: Collection[int]) -> Iterator[tuple[int, list[int], bool]]:
    """As `sample`, for any architecture, but only greedy."""
    width = max(len(each.prompt) for each in draws)
    padding = [width - len(each.prompt) for each in draws]
    ids = torch.tensor([[0] * pad + list(each.prompt) for pad, each in zip(padding, draws, strict=True)])
    rows = model.generate(
        input_ids=ids.to(model.device),
        attention_mask=(torch.arange(width) >= torch.tensor(padding)[:, None]).long().to(model.device),
        max_new_tokens=max(each.most_tokens for each in draws),
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        use_cache=True,
        eos_token_id=list(stop_ids) or None,
        pad_token_id=next(iter(stop_ids), 0),
    )
    for place, row in enumerate(rows[:, width:].tolist()):
        reply = row[: draws[place].most_tokens]
        end = next((column for column, token in enumerate(reply) if token in stop_ids), None)
        yield place, reply[:end], end is not None
