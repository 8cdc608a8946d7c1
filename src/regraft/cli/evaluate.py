"""evaluate and report."""

import json
import logging
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING

from regraft.cli.common.terminal import print_table
from regraft.cli.parser import given
from regraft.core import hub
from regraft.core.config_files import read_document
from regraft.data.settings import DataSettings
from regraft.flows.config import MergeConfig, assignment, merge_layer, overlay, validated
from regraft.graft.sources import Source
from regraft.graft.undo.cleaned import Cleaned, locate_checkpoint
from regraft.graft.vocabulary import Tokenizer
from regraft.inference.devices import choose_device
from regraft.inference.endpoint import clients_at, is_url
from regraft.inference.llama_server import gguf_values, is_gguf
from regraft.run.scores import Measurements
from regraft.stages.evaluate.knowledge import OPEN_BOOKS
from regraft.stages.evaluate.overview import cells
from regraft.stages.evaluate.served import measure_at, measure_gguf
from regraft.stages.evaluate.suite import EvalSuite

if TYPE_CHECKING:
    from regraft.inference.models import Loader

log = logging.getLogger(__name__)


def evaluate(arguments: Namespace) -> None:
    config, suite = _settings(arguments)
    suite.check()
    results = []
    for name, measure in _sittings(arguments, config, suite):
        with redirect_stdout(sys.stderr):  # Libraries print as they are imported, and the JSON must stand alone.
            scores = measure()
        results.append({"model": name, **scores.model_dump()})
        if not arguments.json:
            print(name)
            print_table([["", *row] for row in cells(scores).items()])
    if arguments.json:
        print(json.dumps(results, indent=2))


def _sittings(
    arguments: Namespace, config: MergeConfig, suite: EvalSuite
) -> list[tuple[str, Callable[[], Measurements]]]:
    """Every name is checked before the first model is scored."""
    given_inputs, programs = config.model.model_dump(exclude_none=True), config.llama_cpp
    clients = clients_at(list(filter(is_url, arguments.models)), arguments.key_variables)
    files = {name: Path(name).expanduser() for name in arguments.models if name not in clients and is_gguf(name)}
    sources = {name: locate_checkpoint(name) for name in arguments.models if name not in clients | files}
    sources |= {name: replace(each, given=given_inputs) for name, each in sources.items() if isinstance(each, Cleaned)}
    named = arguments.template_from or config.model.instruct
    chat_sources = [hub.locate(named, weights=False)] if named else [each.settings for each in sources.values()]
    chat_source = next((folder for folder in chat_sources if Tokenizer(folder).template_text), None)
    instruct = Source.locate(named) if suite.settings.knowledge and named else None
    sizes = [each.weights().value_count for each in filter(None, (*sources.values(), instruct))]
    sizes += [gguf_values(file) for file in files.values() if programs.program("llama-server")]
    device = choose_device(suite.settings.device, max(sizes, default=0))

    def loader() -> "Loader":
        from regraft.inference.models import Loader

        return Loader(device, suite.settings.trust_remote_code)

    def of_source(source: Source, open_book: str = "") -> Measurements:
        from regraft.stages.evaluate.measuring import measure, measure_with_open_book

        model = loader().from_source(source, chat_source)
        return measure_with_open_book(model, suite, open_book) if open_book else measure(model, suite)

    def of_name(name: str) -> Measurements:
        if name in clients:
            log.info("%s is behind a chat API, so only its replies are scored", name)
            return measure_at(clients[name], suite)
        return measure_gguf(files[name], programs, suite, loader()) if name in files else of_source(sources[name])

    sittings: list[tuple[str, Callable[[], Measurements]]] = [
        (name, partial(of_name, name)) for name in arguments.models
    ]
    if instruct:
        sittings += [(role or "instruct", partial(of_source, instruct, role)) for role in ("", *OPEN_BOOKS)]
    return sittings


def _settings(arguments: Namespace) -> tuple[MergeConfig, EvalSuite]:
    """A run's config also lends its data, and the questions that were written for it."""
    path = Path(arguments.config).expanduser().absolute() if arguments.config else None
    run = read_document(path) if path else {}
    flags = {"evaluate": given(arguments, "domain", "general", "questions", "quick", "device")}
    layers = [merge_layer(path) if path else {}, *map(assignment, arguments.assignments), flags]
    config = validated(MergeConfig, reduce(overlay, layers), Path.cwd(), "the settings")
    data = validated(DataSettings, run["data"], path.parent, path) if path and run.get("data") else None
    settings = config.evaluation(synthesizes=run.get("synthesize") is not None)
    suite = EvalSuite.of(settings.model_copy(update={"gate": None, "best_by": None}), data)
    if path and settings.knowledge and run.get("output_dir"):
        suite = replace(suite, output_dir=path.parent / Path(str(run["output_dir"])).expanduser())
    return config, suite
