"""evaluate and report."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import replace
from functools import reduce
from pathlib import Path

from regraft import hub
from regraft.cli.layers import named_run
from regraft.cli.parser import given
from regraft.cli.terminal import print_table
from regraft.config import MergeConfig, assignment, merge_layer, overlay, validated
from regraft.config_files import read_document
from regraft.data.settings import DataSettings
from regraft.errors import InputError
from regraft.evaluate.devices import choose_device
from regraft.evaluate.knowledge import OPEN_BOOKS
from regraft.evaluate.overview import cells, overview_of
from regraft.evaluate.suite import EvalSuite
from regraft.graft.sources import Source
from regraft.graft.undo.cleaned import Cleaned, locate_checkpoint
from regraft.graft.vocabulary import Tokenizer
from regraft.rundir.tuned import scan_models


def evaluate(arguments: Namespace) -> None:
    config, suite = _settings(arguments)
    suite.check()
    given_inputs = config.model.model_dump(exclude_none=True)
    sources = [locate_checkpoint(name) for name in arguments.models]
    sources = [replace(each, given=given_inputs) if isinstance(each, Cleaned) else each for each in sources]
    named = arguments.template_from or config.model.instruct
    chat_sources = [hub.locate(named, weights=False)] if named else [source.settings for source in sources]
    chat_source = next((folder for folder in chat_sources if Tokenizer(folder).template_text), None)
    largest = max(source.weights().value_count for source in sources)
    device = choose_device(suite.settings.device, largest)

    sittings = [(name, source, "") for name, source in zip(arguments.models, sources, strict=True)]
    if suite.settings.knowledge and named:
        instruct = Source.locate(named)
        sittings += [("instruct", instruct, ""), *((role, instruct, role) for role in OPEN_BOOKS)]
    results = []
    for name, source, open_book in sittings:
        with redirect_stdout(sys.stderr):  # Libraries print as they are imported, and the JSON must stand alone.
            from regraft.evaluate.measuring import measure, measure_with_open_book
            from regraft.evaluate.models import Loader

            model = Loader(device, suite.settings.trust_remote_code).from_source(source, chat_source)
            scores = measure_with_open_book(model, suite, open_book) if open_book else measure(model, suite)
            del model
        results.append({"model": name, **scores.model_dump()})
        if not arguments.json:
            print(name)
            print_table([["", *row] for row in cells(scores).items()])
    if arguments.json:
        print(json.dumps(results, indent=2))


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


def report(arguments: Namespace) -> None:
    from regraft.evaluate.plots import plots
    from regraft.evaluate.report import write_report

    root = named_run(arguments.root, []).resolve()
    overview = overview_of(root, scan_models(root, None))
    if not overview.statuses:
        raise InputError(f"{root}: holds no checkpoint, such as checkpoint-100. Check the path.")
    print(write_report(overview, plots(overview)))
