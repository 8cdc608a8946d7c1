"""Samples a model's replies, many at once. Each reply has a random seed of its own, so its batch does not matter."""

import random
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import transformers

from regraft.inference.slots import Slots, Tokens

_SPELLING_BONUS = 5.0  # Added to the logit of a token that continues a name.
_MOST_READ = 1024  # About the most tokens of new prompts in one step. It limits the memory for activations.


class Draw(NamedTuple):
    """One reply to sample: the prompt's tokens, and the settings for sampling."""

    prompt: Tokens
    seed: int
    most_tokens: int
    temperature: float
    min_p: float  # A token is never drawn if it is less likely than this share of the likeliest.
    names: Collection[Tokens] = ()  # Token sequences that the sampler helps to complete, once begun.


class Drawn(NamedTuple):
    """A finished reply."""

    place: int  # Its position among the draws.
    tokens: list[int]
    is_whole: bool  # True if the model ended the reply itself.


class _Writing:
    """A reply that is being written."""

    def __init__(self, place: int, draw: Draw) -> None:
        self.place, self.draw, self.chance = place, draw, random.Random(draw.seed)
        self.tokens: list[int] = []
        self._begun: list[Tokens] = []  # The rest of each name whose start the reply ends with.

    def add(self, token: int, stop_ids: Collection[int]) -> Drawn | None:
        """Adds a token, and returns the reply if that has ended it."""
        if token in stop_ids:
            return Drawn(self.place, self.tokens, True)
        self.tokens.append(token)
        self._begun = [name[1:] for name in (*self._begun, *self.draw.names) if name[0] == token and name[1:]]
        return Drawn(self.place, self.tokens, False) if len(self.tokens) >= self.draw.most_tokens else None

    @property
    def continuations(self) -> set[int]:
        """The tokens that would continue a name."""
        return {rest[0] for rest in self._begun}


@torch.inference_mode()
def sample(model: Any, draws: Iterator[Draw], stop_ids: Collection[int], batch_size: int) -> Iterator[Drawn]:
    """Yields each reply as it ends, and starts the next in its place. The model must pass `slots.runs_in_slots`."""
    slots, going = Slots(model, batch_size), list[_Writing]()

    def prompts() -> Iterator[Tokens]:
        for place, draw in enumerate(draws):
            going.append(_Writing(place, draw))
            yield draw.prompt

    waiting = prompts()
    while (logits := slots.advance([reply.tokens[-1] for reply in going], waiting, _MOST_READ)) is not None:
        for slot, token in reversed(list(enumerate(_pick(logits, going).tolist()))):
            if ended := going[slot].add(token, stop_ids):
                slots.end(slot)
                going[slot] = going[-1]
                going.pop()
                yield ended


def generate(model: Any, draws: Iterator[Draw], stop_ids: Collection[int], batch_size: int) -> Iterator[Drawn]:
    """Yields the replies that `sample` would, batch by batch.

    It uses transformers' `generate`, which is slower, but works for any architecture.
    """
    replies = (_Writing(place, draw) for place, draw in enumerate(draws))
    while batch := [reply for _, reply in zip(range(batch_size), replies, strict=False)]:
        yield from _generate_batch(model, batch, stop_ids)


def _generate_batch(model: Any, batch: list[_Writing], stop_ids: Collection[int]) -> list[Drawn]:
    ended: dict[int, Drawn] = {}

    def force_our_choice(_ids: Any, logits: Any) -> Any:
        tokens = _pick(logits, batch)
        for row, token in enumerate(tokens.tolist()):
            if row not in ended and (reply := batch[row].add(token, stop_ids)):
                ended[row] = reply
        return torch.full_like(logits, -torch.inf).scatter(1, tokens[:, None], 0)

    prompts = [reply.draw.prompt for reply in batch]
    width = max(map(len, prompts))
    ids = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.arange(width, 0, -1) <= torch.tensor(list(map(len, prompts)))[:, None]
    model.generate(
        input_ids=ids.to(model.device),
        attention_mask=mask.long().to(model.device),
        logits_processor=transformers.LogitsProcessorList([force_our_choice]),
        max_new_tokens=max(reply.draw.most_tokens for reply in batch),
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        use_cache=True,
        eos_token_id=list(stop_ids) or None,
        pad_token_id=next(iter(stop_ids), 0),
    )
    return list(ended.values())


def _pick(logits: Any, replies: Sequence[_Writing]) -> Any:
    """Samples the next token of each reply. It may change `logits`."""
    if favoured := [(row, token) for row, reply in enumerate(replies) for token in reply.continuations]:
        rows, tokens = zip(*favoured, strict=True)
        logits[list(rows), list(tokens)] += _SPELLING_BONUS
    if not any(reply.draw.temperature for reply in replies):
        return logits.argmax(-1)
    logits = logits.float()
    settings = [(max(reply.draw.temperature, 1e-6), reply.draw.min_p, reply.chance.random()) for reply in replies]
    temperature, min_p, chance = logits.new_tensor(settings).T[:, :, None]
    odds = logits.sub_(logits.amax(-1, keepdim=True)).div_(temperature).exp_()
    sums = odds.masked_fill_(odds < min_p, 0).cumsum_(-1)
    return torch.searchsorted(sums, chance * sums[:, -1:])[:, 0].clamp(max=sums.shape[1] - 1)
