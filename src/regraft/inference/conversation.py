"""One model's side of a chat: its history, and its reply as it is generated."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from regraft.core.errors import InputError
from regraft.inference.models import Candidate

log = logging.getLogger(__name__)
Turn = dict[str, str]


@dataclass
class Conversation:
    name: str
    candidate: Candidate
    system: str | None
    max_new_tokens: int
    temperature: float
    history: list[Turn] = field(default_factory=list)

    def reply(self, prompt: str, show: Callable[[str], None]) -> bool:
        """`show` is given the reply, piece by piece. False if it was cut off."""
        model, tokenizer, stop_ids = self.candidate.model, self.candidate.chat_tokenizer, self.candidate.stop_ids
        ids = torch.tensor([self._fitted(turn := {"role": "user", "content": prompt})], device=model.device)
        streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        streamer.on_finalized_text = lambda text, stream_end=False: show(text)
        sampling = {"temperature": self.temperature} if self.temperature else {"repetition_penalty": 1.0}
        tokens = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=int(min(self.max_new_tokens, self._positions - ids.shape[1])),
            do_sample=bool(self.temperature),
            num_beams=1,
            use_cache=True,
            eos_token_id=stop_ids or None,
            pad_token_id=next(iter(stop_ids), 0),
            streamer=streamer,
            **sampling,
        )[0, ids.shape[1] :].tolist()
        self.history += [turn, {"role": "assistant", "content": tokenizer.decode(tokens, skip_special_tokens=True)}]
        return tokens[-1] in stop_ids

    @property
    def _positions(self) -> float:
        return getattr(self.candidate.model.config.get_text_config(), "max_position_embeddings", None) or math.inf

    def _fitted(self, turn: Turn) -> list[int]:
        """The oldest turns make room for the reply."""
        room, kept = self._positions - min(self.max_new_tokens, self._positions / 2), self.history
        while len(ids := self._encoded([*kept, turn])) > room and kept:
            kept = kept[2:]
        if len(ids) >= self._positions:
            raise InputError(f"{self.name}: takes {self._positions} tokens, and the prompt has {len(ids)}. Shorten it.")
        if len(kept) < len(self.history):
            log.warning("%s takes %d tokens, so it no longer sees the first turns", self.name, self._positions)
        self.history = kept
        return list(ids)

    def _encoded(self, turns: list[Turn]) -> Any:
        opening = [{"role": "system", "content": self.system}] if self.system else []
        try:
            return self.candidate.chat_tokenizer.apply_chat_template(
                [*opening, *turns], add_generation_prompt=True, return_dict=False
            )
        except Exception as error:  # A template can raise anything, and some do for a system prompt.
            raise InputError(f"{self.name}: its chat template refuses this conversation ({error}).") from None
