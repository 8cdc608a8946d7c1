"""Plans an export, which writes a checkpoint such as Megatron's as a transformers model and adds no residual."""

from contextlib import suppress
from pathlib import Path

from regraft.checkpoints.layouts.model_files import CONFIG
from regraft.checkpoints.layouts.registry import layout_of
from regraft.checkpoints.weights.dtypes import F32, SAVE_DTYPES
from regraft.checkpoints.weights.index import Weights
from regraft.checkpoints.weights.recipe import Formula, OutputTensor, Span
from regraft.core import hub
from regraft.core.errors import InputError, RegraftError
from regraft.core.storage import json_bytes
from regraft.graft.chat import finished
from regraft.graft.manifest import Report
from regraft.graft.options import GraftOptions
from regraft.graft.precision import kept_in_fp32
from regraft.graft.sources import ResidualSource, Source
from regraft.graft.vocabulary import Tokenizer


def exported(
    checkpoint: Source, residual_source: ResidualSource, options: GraftOptions, report: Report
) -> tuple[Weights, list[OutputTensor], dict[str, bytes]]:
    """Plans a checkpoint's conversion to transformers: returns its weights, and the tensors and files to write."""
    if not layout_of(checkpoint.folder).is_exportable:
        raise InputError(
            f"{checkpoint.folder}: only a Megatron checkpoint can be exported without a residual. "
            "Give --residual, or --base and --instruct."
        )
    weights, dtype = checkpoint.weights(), SAVE_DTYPES[options.save_dtype]
    config = {**(weights.config or {}), "dtype": dtype.torch_name, "torch_dtype": dtype.torch_name}
    wide = kept_in_fp32([weights.tensors], config)
    report.read_from = weights.read_from
    report.kept_in_fp32 = sorted(wide) if dtype != F32 else []
    tensors = [
        OutputTensor(
            name, F32 if name in wide else dtype, tensor.shape, (Span(0, tensor.count, Formula.COPY, (tensor,)),)
        )
        for name, tensor in weights.tensors.items()
    ]
    tokenizer = _tokenizer(checkpoint.folder, residual_source.base)
    if not tokenizer.has_vocabulary:
        report.warnings.append(
            "the checkpoint's tokenizer was not found, so the export has none. Name one with --base."
        )
    config |= {f"{role}_token_id": tokenizer.special_id(f"{role}_token") for role in ("bos", "eos", "pad")}
    files = tokenizer.files | tokenizer.template_files | {CONFIG: json_bytes(config)}
    home = Source(str(tokenizer.folder), tokenizer.folder)
    return weights, tensors, finished(files, {tensor.name: tensor.shape for tensor in tensors}, [home], report)


def _tokenizer(folder: Path, base: Source | None) -> Tokenizer:
    """Returns the base's tokenizer, else the one that the trainer saved, else the one that the trainer was given."""
    own = Tokenizer(base.folder if base else folder / "tokenizer")
    name = layout_of(folder)(folder, None).trainer_setting("tokenizer_model")
    if not own.has_vocabulary and isinstance(name, str):
        with suppress(RegraftError):
            return Tokenizer(hub.locate(name, weights=False))
    return own
