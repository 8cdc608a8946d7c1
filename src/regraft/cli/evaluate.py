"""`regraft evaluate`: scores folders, GGUF files and servers, and prints the scores."""

import json
import logging
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path

from regraft.cli.common.terminal import print_table
from regraft.cli.parser import given
from regraft.core import hub
from regraft.core.config_files import read_document
from regraft.data.settings import DataSettings
from regraft.flows.config import MergeConfig, assignment, merge_layer, overlay, validated
from regraft.graft.sources import Source
from regraft.graft.undo.cleaned import Cleaned, locate_checkpoint
from regraft.graft.vocabulary import Tokenizer
from regraft.inference.endpoint import clients_at, is_url
from regraft.inference.llama_server import gguf_values, is_gguf
from regraft.run.scores import Measurements
from regraft.stages.evaluate.knowledge import OPEN_BOOKS
from regraft.stages.evaluate.overview import cells
from regraft.stages.evaluate.scorer import Scorer
from regraft.stages.evaluate.suite import EvalSuite

log = logging.getLogger(__name__)


def evaluate(arguments: Namespace) -> None:
    """Scores each model that is named, and stores nothing."""
    config, suite = _settings(arguments)
    suite.check()
    results = []
    for name, measure in _scorings(arguments, config, suite):
        with redirect_stdout(sys.stderr):  # Libraries print as they are imported, and the JSON must stand alone.
            scores = measure()
        results.append({"model": name, **scores.model_dump()})
        if not arguments.json:
            print(name)
            print_table([["", *row] for row in cells(scores).items()])
    if arguments.json:
        print(json.dumps(results, indent=2))


def _scorings(
    arguments: Namespace, config: MergeConfig, suite: EvalSuite
) -> list[tuple[str, Callable[[], Measurements]]]:
    """Returns each model's name, with a function that scores the model.

    Every name is checked here, so that a mistake shows before the first model is scored.
    """
    given_inputs, programs = config.model.model_dump(exclude_none=True), config.llama_cpp
    clients = clients_at(list(filter(is_url, arguments.models)), arguments.key_variables)
    files = {name: Path(name).expanduser() for name in arguments.models if name not in clients and is_gguf(name)}
    sources = {name: locate_checkpoint(name) for name in arguments.models if name not in clients | files}
    sources |= {
        name: replace(source, given=given_inputs) for name, source in sources.items() if isinstance(source, Cleaned)
    }
    named = arguments.template_from or config.model.instruct
    chat_sources = [hub.locate(named, weights=False)] if named else [source.settings for source in sources.values()]
    chat_source = next((folder for folder in chat_sources if Tokenizer(folder).template_text), None)
    instruct = Source.locate(named) if suite.settings.knowledge and named else None
    sizes = [source.parameter_count() for source in filter(None, (*sources.values(), instruct))]
    sizes += [gguf_values(file) for file in files.values() if programs.program("llama-server")]
    scorer, largest = Scorer(suite), max(sizes, default=0)

    def score_source(source: Source, open_book: str = "") -> Measurements:
        candidate = scorer.loader(largest).from_source(source, chat_source)
        return scorer.measure_with_open_book(candidate, open_book) if open_book else scorer.measure(candidate)

    def score(name: str) -> Measurements:
        if name in clients:
            log.info("%s is behind a chat API, so only its replies are scored", name)
            return scorer.measure_server(clients[name])
        return scorer.measure_gguf(files[name], programs, largest) if name in files else score_source(sources[name])

    scorings: list[tuple[str, Callable[[], Measurements]]] = [(name, partial(score, name)) for name in arguments.models]
    if instruct:
        scorings += [(role or "instruct", partial(score_source, instruct, role)) for role in ("", *OPEN_BOOKS)]
    return scorings


def _settings(arguments: Namespace) -> tuple[MergeConfig, EvalSuite]:
    """Returns the settings and the tests for `regraft evaluate`.

    If --config is a run's config, its validation data and generated questions are used too.
    """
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
