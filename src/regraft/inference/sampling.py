"""Samples a model's replies in batches.

Unlike transformers' `generate`, it runs a prompt that several replies share only once, and gives each reply its own
random seed.
"""

import functools
import inspect
import random
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import torch

_COMPACT_AT = 0.85  # Removing finished rows copies the cache, so that waits until only this share is still going.
_SPELLING_BONUS = 5.0  # Added to the logit of a token that continues a name.


class Draw(NamedTuple):
    """One reply to sample: the prompt's tokens, and the settings for sampling."""

    prompt: tuple[int, ...]
    seed: int
    most_tokens: int
    temperature: float
    min_p: float  # A token is never drawn if it is less likely than this share of the likeliest.
    names: Collection[tuple[int, ...]] = ()  # Token sequences that the sampler helps to complete, once begun.


def can_sample(model: Any) -> bool:
    """True if `sample` can run the model, which needs a key-value cache and must take each token's position."""
    return {_cache_name(model), "position_ids", "logits_to_keep"} <= _arguments_of(model.__class__)


def _cache_name(model: Any) -> str:
    """Returns the name of the model's cache argument, which transformers renamed within version 5."""
    return "cache" if "cache" in _arguments_of(model.__class__) else "past_key_values"


@functools.cache
def _arguments_of(architecture: Any) -> frozenset[str]:
    return frozenset(inspect.signature(architecture.forward).parameters)


def has_only_full_attention(model: Any) -> bool:
    """True if no layer of the model has a sliding window or a recurrent state."""
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or (["sliding"] if getattr(config, "sliding_window", None) else [])
    return set(kinds) <= {"full_attention"} and not getattr(model, "_is_stateful", False)


@torch.inference_mode()
def sample(model: Any, draws: Sequence[Draw], stop_ids: Collection[int]) -> Iterator[tuple[int, list[int], bool]]:
    """Yields each reply as it ends: its position in `draws`, its tokens, and whether it stopped by itself."""
    prompts = list(dict.fromkeys(draw.prompt for draw in draws))
    logits, cache, mask = _read(model, prompts)
    chances, replies = [random.Random(draw.seed) for draw in draws], [list[int]() for _ in draws]
    rows, going = list(range(len(draws))), set(range(len(draws)))
    chosen = torch.tensor([prompts.index(draw.prompt) for draw in draws], device=model.device)
    cache.reorder_cache(chosen)
    logits, mask = logits[chosen], mask[chosen]
    while True:
        for place, row in enumerate(rows):
            for token in _continuations(replies[row], draws[row].names):
                logits[place, token] += _SPELLING_BONUS
        tokens = _pick(logits, [draws[row] for row in rows], [chances[row].random() for row in rows])
        for row, token in zip(rows, tokens.tolist(), strict=True):
            if row in going:
                if token not in stop_ids:
                    replies[row].append(token)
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
    """Returns the token ids that would continue one of `names`, given as token ids, whose start the reply ends with."""
    return {name[end] for name in names for end in range(1, len(name)) if tuple(reply[-end:]) == name[:end]}


def _read(model: Any, prompts: Sequence[tuple[int, ...]]) -> tuple[Any, Any, Any]:
    """Runs the prompts through the model, and returns the last logits, the cache and the attention mask.

    The tokens that all prompts start with are read only once.
    """
    # With a shared start, the padding lies in the middle of a row, and only full attention skips it there.
    same = takewhile(lambda tokens: len(set(tokens)) == 1, zip(*(prompt[:-1] for prompt in prompts), strict=False))
    shared = len(list(same)) if has_only_full_attention(model) else 0
    width, cache = max(map(len, prompts)), None
    mask = torch.tensor(
        [[1] * shared + [0] * (width - len(prompt)) + [1] * (len(prompt) - shared) for prompt in prompts]
    )
    ids = torch.zeros_like(mask).masked_scatter(
        mask.bool(), torch.tensor([token for prompt in prompts for token in prompt])
    )
    ids, mask = ids.to(model.device), mask.to(model.device)
    if shared:
        _, cache = _forward(model, ids[:1, :shared], mask[:1, :shared], None)
        cache.reorder_cache(ids.new_zeros(len(prompts)))
    return *_forward(model, ids[:, shared:], mask, cache), mask


def _forward(model: Any, ids: Any, mask: Any, cache: Any) -> tuple[Any, Any]:
    """Runs the model on `ids`, and returns the logits of the last position and the cache."""
    positions, name = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :], _cache_name(model)
    output = model(ids, attention_mask=mask, position_ids=positions, use_cache=True, logits_to_keep=1, **{name: cache})
    return output.logits[:, -1], getattr(output, name)


def _pick(logits: Any, draws: Sequence[Draw], chances: list[float]) -> Any:
    """Samples the next token of each reply in a batch, given a uniform random number for each in `chances`."""
    if not any(draw.temperature for draw in draws):
        return logits.argmax(-1)
    logits = logits.float()
    settings = [(max(draw.temperature, 1e-6), draw.min_p, chance) for draw, chance in zip(draws, chances, strict=True)]
    temperature, min_p, chance = logits.new_tensor(settings).T[:, :, None]
    odds = ((logits - logits.amax(-1, keepdim=True)) / temperature).exp()
    sums = (odds * (odds >= min_p)).cumsum(-1)
    return torch.searchsorted(sums, chance * sums[:, -1:])[:, 0].clamp(max=sums.shape[1] - 1)


def generate(model: Any, draws: Sequence[Draw], stop_ids: Collection[int]) -> Iterator[tuple[int, list[int], bool]]:
    """Yields each greedy reply's position in `draws`, its tokens, and whether it stopped by itself.

    It uses transformers' `generate`, so unlike `sample` it works for any architecture.
    """
    width = max(len(draw.prompt) for draw in draws)
    padding = [width - len(draw.prompt) for draw in draws]
    ids = torch.tensor([[0] * pad + list(draw.prompt) for pad, draw in zip(padding, draws, strict=True)])
    rows = model.generate(
        input_ids=ids.to(model.device),
        attention_mask=(torch.arange(width) >= torch.tensor(padding)[:, None]).long().to(model.device),
        max_new_tokens=max(draw.most_tokens for draw in draws),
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
