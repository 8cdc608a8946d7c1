"""Scores a model as its users will meet it: behind a server, or as a GGUF in llama-server."""

import logging
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TYPE_CHECKING

from regraft.core.errors import InputError
from regraft.inference.endpoint import Client, Endpoint, Reply
from regraft.inference.llama_cpp import LlamaCpp
from regraft.inference.llama_server import serving
from regraft.run.scores import Measurements
from regraft.stages.evaluate.asking import mark_replies
from regraft.stages.evaluate.suite import EvalSuite

if TYPE_CHECKING:
    from regraft.inference.models import Loader

_SLOTS = 4
_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}  # As a folder is scored.

log = logging.getLogger(__name__)


def measure_at(client: Client, suite: EvalSuite) -> Measurements:
    """A chat API gives no losses."""

    def reply(prompt: str) -> Reply:
        options = {"temperature": 0, "max_tokens": suite.settings.max_new_tokens}
        return client.reply([{"role": "user", "content": prompt}], **options)

    with ThreadPool(client.settings.concurrency) as pool:
        return mark_replies(lambda prompts: list(pool.imap(reply, prompts)), suite)


def measure_gguf(
    file: Path, programs: LlamaCpp, suite: EvalSuite, loader: "Loader", graft: Path | None = None
) -> Measurements:
    """The replies are llama-server's. The losses, and the harness, take the file's rounded weights in transformers."""
    from regraft.stages.evaluate.measuring import measure_losses

    with serving(programs, file, _SLOTS, on_cpu=loader.device == "cpu") as url:
        endpoint = Endpoint(url=url, model=file.stem, concurrency=_SLOTS, retries=1, extra_body=_NO_THINKING)
        scores = measure_at(Client(endpoint, is_ours=True), suite)
    try:
        candidate = loader.from_gguf(file, graft)
    except InputError as error:
        log.warning("%s So only its replies are scored", error)
        return scores
    scores.metrics = measure_losses(candidate, suite) | scores.metrics
    if suite.settings.tasks:
        from regraft.stages.evaluate.harness import run_tasks

        scores.metrics |= run_tasks(candidate, suite.settings)
    return scores
