"""`regraft export`: writes one model as a GGUF file."""

from argparse import Namespace
from functools import reduce
from pathlib import Path

from regraft.checkpoints.layouts.model_files import ADAPTER_CONFIG, CONFIG
from regraft.cli.common.layers import file_layer
from regraft.cli.common.speakers import speakers_for
from regraft.cli.parser import given
from regraft.core.errors import InputError, UsageError
from regraft.core.formatting import size_text
from regraft.flows.config import MergeConfig, assignment, overlay, validated
from regraft.graft.sources import Source
from regraft.graft.undo.cleaned import Cleaned
from regraft.stages.export.programs import Converter
from regraft.stages.export.settings import ExportSettings
from regraft.stages.export.writing import export_file, modelfile_of


def export(arguments: Namespace) -> None:
    flags = {"export": given(arguments, "llama_cpp", "quantize")}
    layers = [file_layer(arguments), *map(assignment, arguments.assignments), flags]
    settings = validated(MergeConfig, reduce(overlay, layers), Path.cwd(), "the settings").export or ExportSettings()
    out = Path(arguments.out).expanduser().absolute()
    if len(settings.quantize) > 1:
        raise UsageError(f"one file has one type. Choose with --quantize, such as --quantize {settings.quantize[0]}")
    if out.suffix != ".gguf" or not out.name.isprintable():
        raise UsageError(f"{out}: is no name for a GGUF file. Give --out one such as model.gguf")
    Converter(settings).check(serves=False)
    source = speakers_for([arguments.model], {}, average=False)[0].model
    assert isinstance(source, Source)
    folder = source.with_weights().folder
    if isinstance(source, Cleaned) or not (folder / CONFIG).is_file() or (folder / ADAPTER_CONFIG).exists():
        raise InputError(
            f"{arguments.model}: is no whole model in transformers' format. Graft it, and export the graft."
        )
    if out.resolve().is_relative_to(folder.resolve()):
        raise UsageError(f"{out}: is in the model's own folder. Choose an --out outside it.")
    manifest = export_file(folder, out.stem, out, settings)
    print(f"{arguments.out}: exported as {settings.quantize[0]}, {size_text(manifest.size)}")
    print(f"For Ollama: {modelfile_of(Path(arguments.out))}")
