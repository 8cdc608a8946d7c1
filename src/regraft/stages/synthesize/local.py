"""A generator that runs in this process. It is loaded only when something is left to write."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING

from regraft.checkpoints.layouts.registry import open_model
from regraft.core import hub
from regraft.core.errors import InputError
from regraft.core.hardware.cpu import has_fast_bf16, keep_freed_memory
from regraft.data.tokenizer import document_marks, encode
from regraft.data.wording import spelled
from regraft.inference.devices import choose_device
from regraft.inference.endpoint import Reply
from regraft.stages.synthesize.requests import Request

if TYPE_CHECKING:
    from regraft.inference.models import Candidate

_MIN_P = 0.03  # Of a reply. Replay is drawn from the whole distribution, which is the one that training should keep.

log = logging.getLogger(__name__)


class LocalGenerator:
    def __init__(self, name: str, device: str, batch_size: int, trust_remote_code: bool) -> None:
        self.name, self._device, self._batch_size, self._trusts = name, device, batch_size, trust_remote_code

    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Reply]]:
        import torch

        from regraft.inference.sampling import Draw, sample

        loaded = self._loaded
        for batch in self._batches(requests):
            draws = [
                Draw(
                    self._prompt(each),
                    each.seed,
                    each.most_tokens,
                    each.temperature,
                    _MIN_P * bool(each.turns),
                    self._names(each),
                )
                for each in batch
            ]
            try:
                for place, reply, is_whole in sample(loaded.model, draws, loaded.stop_ids):
                    yield batch[place], Reply(loaded.tokenizer.decode(reply, skip_special_tokens=True), is_whole)
            except torch.OutOfMemoryError:
                raise InputError(f"{self.name}: ran out of memory. Lower synthesize.batch_size.") from None

    def _batches(self, requests: Sequence[Request]) -> Iterator[list[Request]]:
        """Of about the same size, and of requests with the same examples."""
        ordered = sorted(requests, key=lambda each: (each.turns[:-1], each.most_tokens, each.turns))
        for _, group in groupby(ordered, lambda each: each.turns[:-1]):
            alike = list(group)
            count = -(-len(alike) // self._batch_size)
            yield from (alike[n * len(alike) // count : (n + 1) * len(alike) // count] for n in range(count))

    def _names(self, request: Request) -> set[tuple[int, ...]]:
        """A small model starts a rare name rightly and ends it wrongly, in a fifth of its texts."""
        names = {word for turn in request.turns[-1:] for word in spelled(turn) if word[0].isupper()}
        written = [space + name for name in names for space in ("", " ")]
        return set(map(tuple, encode(self._loaded.tokenizer, written))) if written else set()

    def _prompt(self, request: Request) -> tuple[int, ...]:
        tokenizer = self._loaded.tokenizer
        if not request.turns:
            opening, closing = document_marks(tokenizer)
            if not (opening or closing):
                raise InputError(f"{self.name}: has no token that starts or ends a text. Name data.replay.corpus.")
            return tuple(opening or closing)
        if not tokenizer.chat_template:
            raise InputError(f"{self.name}: has no chat template. Name an instruct model as synthesize.model.")
        options = {"add_generation_prompt": True, "return_dict": False, "enable_thinking": False}
        return tuple(tokenizer.apply_chat_template(request.messages, **options))

    @cached_property
    def _loaded(self) -> "Candidate":
        folder = hub.locate(self.name)
        device = choose_device(self._device, open_model(folder).value_count)
        from regraft.inference.models import Loader
        from regraft.inference.sampling import can_sample

        log.info("loading %s on %s", self.name, device)
        if device == "cpu":
            keep_freed_memory()
        loaded = Loader(device, self._trusts, "bfloat16" if device == "cpu" and has_fast_bf16() else None).from_folder(
            folder
        )
        if not can_sample(loaded.model):
            raise InputError(
                f"{self.name}: its architecture cannot write here. Set synthesize.endpoint, or data.replay.corpus."
            )
        return loaded
