"""`regraft export`: writes one model as a GGUF file, or as a LoRA adapter for the instruct model."""

import json
import shlex
from argparse import Namespace
from functools import reduce
from pathlib import Path

from regraft.checkpoints.layouts.model_files import ADAPTER_CONFIG, CONFIG
from regraft.checkpoints.weights.compute import choose_kernel
from regraft.cli.common.layers import file_layer, graft_flags
from regraft.cli.common.speakers import plan_behind, speakers_for
from regraft.cli.parser import given
from regraft.core.errors import InputError, UsageError
from regraft.core.formatting import size_text
from regraft.flows.config import Layer, MergeConfig, assignment, overlay, validated
from regraft.graft.execute import execute
from regraft.graft.sources import Source
from regraft.graft.undo.cleaned import Cleaned
from regraft.stages.export.programs import Converter
from regraft.stages.export.settings import ExportSettings
from regraft.stages.export.writing import export_file, modelfile_of

_VLLMS_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # The values that --max-lora-rank takes.


def export(arguments: Namespace) -> None:
    grafting = graft_flags(arguments)
    if arguments.to == "adapter":
        _as_adapter(arguments, grafting)
    elif grafting:
        raise UsageError("the graft's flags are for --to adapter. For a GGUF file, graft first, and export the graft.")
    else:
        _as_gguf(arguments)


def _as_adapter(arguments: Namespace, grafting: Layer) -> None:
    from regraft.graft.as_adapter import plan_adapter  # Imported late, because it imports torch.

    if given(arguments, "llama_cpp", "quantize"):
        raise UsageError("--quantize and --llama-cpp are for a GGUF file. Leave them out with --to adapter.")
    flags = reduce(overlay, [file_layer(arguments), *map(assignment, arguments.assignments), grafting])
    plan, out = plan_adapter(plan_behind(arguments.model, flags)), Path(arguments.out).expanduser().absolute()
    manifest, settings = execute(plan, out, choose_kernel(None)), json.loads(plan.side_files[ADAPTER_CONFIG])
    instruct, rank = settings["base_model_name_or_path"], settings["r"]
    print(f"{arguments.out}: exported as an adapter of rank {rank} for {instruct}, {size_text(manifest.size)}")
    if limit := next((allowed for allowed in _VLLMS_RANKS if allowed >= rank), None):
        serving = ["--enable-lora", "--max-lora-rank", str(limit), "--lora-modules", f"graft={out}"]
        print(f"For vLLM: {shlex.join(['vllm', 'serve', instruct, *serving])}")


def _as_gguf(arguments: Namespace) -> None:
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
