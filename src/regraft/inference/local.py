"""A chat model that runs in this process. Importing this module imports torch."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers

from regraft.core.errors import InputError
from regraft.data.tokenizer import document_marks, encode
from regraft.data.wording import spelled
from regraft.inference.chat import THINK, Reply, Request, thinking_options
from regraft.inference.models import Candidate
from regraft.inference.packing import Product, packed_products, using
from regraft.inference.sampling import Draw, Drawn, generate, sample
from regraft.inference.slots import runs_in_slots

# A sampled reply uses no token that is less likely than this share of the likeliest. Replay has no such limit, because
# the base model's whole distribution is what training should keep.
_MIN_P = 0.03

log = logging.getLogger(__name__)


@dataclass
class LocalChatModel:
    """A model that is loaded in this process, with the `ChatModel` interface."""

    name: str
    candidate: Candidate
    batch_size: int = 1
    length_setting: str = "--max-new-tokens"  # The setting that an error tells the user to lower.
    thinks: bool = False

    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Reply]]:
        """Yields each request with its reply. A request with a seed is sampled, and any other is greedy.

        The requests are begun in their order, so those whose prompts start alike should be near each other. If memory
        runs out, fewer replies are written at once from then on.
        """
        model, stop_ids, waiting = self.candidate.model, self.candidate.stop_ids, list(requests)
        while waiting:
            at_once, ended = min(self.batch_size, len(waiting)), set[int]()
            with suppress(torch.OutOfMemoryError), using(self._products):
                for place, tokens, is_whole in self._write(model, map(self._draw, waiting), stop_ids, at_once):
                    ended.add(place)
                    yield waiting[place], self._reply(waiting[place], tokens, is_whole)
            if waiting := [request for place, request in enumerate(waiting) if place not in ended]:
                if at_once == 1:
                    raise InputError(f"{self.name}: ran out of memory for a single reply. Lower {self.length_setting}.")
                self.batch_size = at_once // 2
                log.info("%s ran out of memory, and goes on with %d replies at once", self.name, self.batch_size)

    def _reply(self, request: Request, tokens: list[int], is_whole: bool) -> Reply:
        """Returns a reply as text, which shows if it was cut off in reasoning that the chat template opened."""
        opening = THINK if not is_whole and request.turns and self._template_opens_thinking else ""
        return Reply(opening + self._text(tokens), is_whole)

    @cached_property
    def _template_opens_thinking(self) -> bool:
        prompt = self.candidate.chat_tokenizer.decode(self._prompt(Request(("Hello",), None, 1, 0)))
        return str(prompt).rstrip().endswith(THINK)

    @cached_property
    def _write(self) -> Callable[..., Iterator[Drawn]]:
        if runs_in_slots(self.candidate.model):
            return sample
        log.info(
            "regraft's own batching cannot run %s, so transformers' slower `generate` writes its replies", self.name
        )
        return generate

    @cached_property
    def _products(self) -> dict[Any, Product]:
        return packed_products(self.candidate.model)

    def fitted(self, request: Request, system: str | None) -> Request:
        """Returns the request without the oldest turns that do not fit in the model's context.

        Raises InputError if the last turn alone is too long.
        """
        positions, kept = self._positions, request
        room = positions - min(request.most_tokens, positions / 2)
        while (length := len(self._prompt(kept, system))) > room and len(kept.turns) > 1:
            kept = kept._replace(turns=kept.turns[2:])
        if length >= positions:
            raise InputError(
                f"{self.name}: reads at most {positions} tokens, and the prompt has {length}. Shorten the prompt."
            )
        if kept != request:
            log.warning(
                "%s reads at most %d tokens, so it no longer sees the first turns of the conversation",
                self.name,
                positions,
            )
        return kept._replace(most_tokens=int(min(request.most_tokens, positions - length)))

    def stream(self, request: Request, system: str | None, show: Callable[[str], None]) -> Reply:
        """Returns the reply to one request, sampled with the model's own generation config if it has a temperature."""
        model, stop_ids = self.candidate.model, self.candidate.stop_ids
        ids = torch.tensor([self._prompt(request, system)], device=model.device)
        streamer = transformers.TextStreamer(self.candidate.chat_tokenizer, skip_prompt=True, skip_special_tokens=True)
        streamer.on_finalized_text = lambda text, stream_end=False: show(text)
        sampling = {"temperature": request.temperature} if request.temperature else {"repetition_penalty": 1.0}
        tokens = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=request.most_tokens,
            do_sample=bool(request.temperature),
            num_beams=1,
            use_cache=True,
            eos_token_id=stop_ids or None,
            pad_token_id=next(iter(stop_ids), 0),
            streamer=streamer,
            **sampling,
        )[0, ids.shape[1] :].tolist()
        return Reply(self._text(tokens), tokens[-1] in stop_ids)

    def _draw(self, request: Request) -> Draw:
        if request.seed is None:
            return Draw(self._prompt(request), 0, request.most_tokens, 0, 0)
        prompt, min_p = (self._prompt(request), _MIN_P) if request.turns else (self._start_of_document(), 0.0)
        return Draw(prompt, request.seed, request.most_tokens, request.temperature, min_p, self._names_in(request))

    def _names_in(self, request: Request) -> set[tuple[int, ...]]:
        """Returns the token ids of each capitalised word in the request's last turn, which is taken to be a name.

        Once a reply begins such a name, the sampler favours the tokens that complete it. Without that help, a small
        model starts a rare name rightly and ends it wrongly in a fifth of its texts.
        """
        names = {word for turn in request.turns[-1:] for word in spelled(turn) if word[0].isupper()}
        written = [space + name for name in names for space in ("", " ")]
        return set(map(tuple, encode(self.candidate.chat_tokenizer, written))) if written else set()

    def _prompt(self, request: Request, system: str | None = None) -> tuple[int, ...]:
        """Returns the tokens that the chat template makes of a request."""
        try:
            tokens = self.candidate.chat_tokenizer.apply_chat_template(
                request.messages(system), add_generation_prompt=True, return_dict=False, **thinking_options(self.thinks)
            )
        except Exception as error:  # A template can raise anything, and some do for a system prompt.
            raise InputError(f"{self.name}: its chat template refuses this conversation ({error}).") from None
        return tuple(tokens)

    def _start_of_document(self) -> tuple[int, ...]:
        opening, closing = document_marks(self.candidate.tokenizer)
        if not (opening or closing):
            raise InputError(
                f"{self.name}: has no token that starts or ends a text, so it cannot write replay, the general text "
                "that is mixed into the training data. "
                "Name general text of your own as data.replay.corpus."
            )
        return tuple(opening or closing)

    def _text(self, tokens: list[int]) -> str:
        return str(self.candidate.chat_tokenizer.decode(tokens, skip_special_tokens=True))

    @property
    def _positions(self) -> float:
        return getattr(self.candidate.model.config.get_text_config(), "max_position_embeddings", None) or math.inf
