"""evaluate and report."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import replace
from functools import reduce
from pathlib import Path

from regraft import hub
from regraft.cli.parser import given
from regraft.cli.terminal import print_table
from regraft.config import MergeConfig, assignment, merge_layer, overlay, validated
from regraft.config_files import read_document
from regraft.data.settings import DataSettings
from regraft.errors import InputError
from regraft.evaluate.devices import choose_device
from regraft.evaluate.overview import cells, overview_of
from regraft.evaluate.settings import EvaluateSettings
from regraft.evaluate.suite import EvalSuite
from regraft.graft.undo.cleaned import Cleaned, locate_checkpoint
from regraft.graft.vocabulary import Tokenizer
from regraft.rundir.tuned import scan_models
from regraft.storage import require_folder


def evaluate(arguments: Namespace) -> None:
    path = Path(arguments.config).expanduser() if arguments.config else None
    flags = {"evaluate": given(arguments, "domain", "general", "questions", "quick", "device")}
    layers = [merge_layer(path) if path else {}, *map(assignment, arguments.assignments), flags]
    config = validated(MergeConfig, reduce(overlay, layers), Path.cwd(), "the settings")
    section = read_document(path).get("data") if path else None
    data = validated(DataSettings, section, path.absolute().parent, path) if path and section else None
    suite = EvalSuite.of(
        (config.evaluate or EvaluateSettings()).model_copy(update={"gate": None, "best_by": None}), data
    )
    suite.check()

    given_inputs = config.model.model_dump(exclude_none=True)
    sources = [locate_checkpoint(name) for name in arguments.models]
    sources = [replace(each, given=given_inputs) if isinstance(each, Cleaned) else each for each in sources]
    named = arguments.template_from or config.model.instruct
    chat_sources = [hub.locate(named, weights=False)] if named else [source.folder for source in sources]
    chat_source = next((folder for folder in chat_sources if Tokenizer(folder).template_text), None)
    largest = max(source.weights().value_count for source in sources)
    device = choose_device(suite.settings.device, largest)

    results = []
    for name, source in zip(arguments.models, sources, strict=True):
        with redirect_stdout(sys.stderr):  # Libraries print as they are imported, and the JSON must stand alone.
            from regraft.evaluate.measuring import measure
            from regraft.evaluate.models import Loader

            scores = measure(Loader(device, suite.settings.trust_remote_code).from_source(source, chat_source), suite)
        results.append({"model": name, **scores.model_dump()})
        if not arguments.json:
            print(name)
            print_table([["", *row] for row in cells(scores).items()])
    if arguments.json:
        print(json.dumps(results, indent=2))


def report(arguments: Namespace) -> None:
    from regraft.evaluate.plots import plots
    from regraft.evaluate.report import write_report

    root = Path(arguments.root).expanduser().resolve()
    require_folder(root)
    overview = overview_of(root, scan_models(root, None))
    if not overview.statuses:
        raise InputError(f"{root}: holds no checkpoint, such as checkpoint-100. Check the path.")
    print(write_report(overview, plots(overview)))
