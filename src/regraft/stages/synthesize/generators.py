"""The models that write for this stage: one that runs in this process, or one behind a server."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from regraft.checkpoints.layouts.registry import open_model
from regraft.core import hub
from regraft.core.errors import InputError, TransientError
from regraft.graft.vocabulary import Tokenizer
from regraft.inference.chat import Reply, Request
from regraft.inference.copies import Copies
from regraft.inference.devices import choose_device, dtype_on, places_for_copies
from regraft.inference.endpoint import Client, Endpoint
from regraft.inference.served import ServedChatModel
from regraft.inference.starting import running_server
from regraft.stages.synthesize.settings import SynthesizeSettings

if TYPE_CHECKING:
    from regraft.inference.local import LocalChatModel

_MOST_EMPTY_IN_A_ROW = 16
_KEPT = "The replies so far are kept"

log = logging.getLogger(__name__)


class Generator(Protocol):
    """The part of a `ChatModel` that this stage uses."""

    name: str

    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Reply]]:
        """Yields each request with its reply, as soon as the reply is finished."""


@dataclass
class LocalGenerator:
    """A local chat model that is loaded only when something is left to write.

    If the idle GPUs have room for several copies, each runs in a child process, which ends when `children` is closed.
    """

    name: str
    settings: SynthesizeSettings
    trust_remote_code: bool
    children: ExitStack
    followed_by: str | None = None  # The model that this process loads next. The device must have room for it too.

    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Reply]]:
        if any(request.turns for request in requests) and not self._has_template:
            raise InputError(f"{self.name}: has no chat template. Name an instruct model as synthesize.model.")
        return self._model.replies(requests)

    @cached_property
    def _has_template(self) -> bool:
        return bool(Tokenizer(hub.locate(self.name, weights=False)).template_text)

    @cached_property
    def _model(self) -> Generator:
        parameters = max(open_model(hub.locate(name)).value_count for name in (self.name, self.followed_by) if name)
        load = partial(_load, self.name, self.settings, self.trust_remote_code, parameters)
        if len(places := places_for_copies(self.settings.device, parameters)) > 1:
            import torch

            if torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
                return self.children.enter_context(Copies(self.name, load, places, self.settings.batch_size))
        return load()


def _load(name: str, settings: SynthesizeSettings, trust_remote_code: bool, parameters: int) -> "LocalChatModel":
    device = choose_device(settings.device, parameters, key="synthesize.device")
    # These import torch, which must not start before the device is chosen.
    from regraft.inference.local import LocalChatModel
    from regraft.inference.models import Loader

    log.info("loading %s on %s", name, device)
    loaded = Loader(device, trust_remote_code, dtype_on(device, fastest=True)).from_folder(hub.locate(name))
    return LocalChatModel(name, loaded, settings.batch_size, "synthesize.max_new_tokens")


class ServedGenerator:
    """A served chat model that fails if the server gives only empty replies.

    A server that the config starts is started when something is left to write, and stopped when `servers` is closed.
    """

    def __init__(self, settings: Endpoint, root: Path, servers: ExitStack) -> None:
        self.name, self._url = settings.model, settings.url
        self._settings, self._root, self._servers = settings, root, servers
        self._has_written = False

    @cached_property
    def _model(self) -> ServedChatModel:
        settings = self._settings
        if settings.start:
            self._servers.enter_context(running_server(settings, self._root / "logs" / "server.log"))
        return ServedChatModel(settings.url, Client(settings, is_ours=bool(settings.start)), forgives=True)

    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Reply]]:
        """Yields each request with its reply.

        An empty reply is held back until another reply shows that the server works. If none does, the empty reply
        stays out of the journal, and the next run asks for it again.
        """
        stop, empty = threading.Event(), list[tuple[Request, Reply]]()
        try:
            for request, reply in self._model.replies(requests, stop):
                if reply.text.strip() or reply.refusal:
                    yield from (*empty, (request, reply))
                    empty, self._has_written = [], True
                else:
                    empty.append((request, reply))
                    if len(empty) >= _MOST_EMPTY_IN_A_ROW:
                        stop.set()
        except TransientError as error:
            raise TransientError(f"{error} {_KEPT}.") from None
        if stop.is_set() or not self._has_written:
            raise TransientError(
                f"{self._url}: its replies are empty. Check the server. For a model that reasons, raise "
                f"synthesize.max_new_tokens. {_KEPT}."
            )
        yield from empty
