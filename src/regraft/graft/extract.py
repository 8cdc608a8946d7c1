"""`regraft.extract_residual`: stores instruct minus base, with the instruct model's chat settings."""

import json
from pathlib import Path

from regraft.checkpoints.layouts.model_files import CONFIG, GENERATION_CONFIG, PROCESSOR_FILES
from regraft.checkpoints.weights.blocks import Progress
from regraft.checkpoints.weights.compute import choose_kernel
from regraft.checkpoints.weights.dtypes import F32, SAVE_DTYPES
from regraft.checkpoints.weights.recipe import Formula, OutputTensor, Span
from regraft.checkpoints.weights.tensors import Tensors
from regraft.core.errors import InputError, explaining_os_errors
from regraft.core.formatting import few
from regraft.core.storage import read_small_file
from regraft.graft import lineage
from regraft.graft.ancestry import why_swapped
from regraft.graft.config.files import code_in, names_code
from regraft.graft.descent import storing_signs
from regraft.graft.execute import execute
from regraft.graft.manifest import Manifest, Report
from regraft.graft.matching import match
from regraft.graft.model_config import extra_layers
from regraft.graft.names import in_absent_submodules, is_computed_buffer, is_vocabulary
from regraft.graft.options import GraftOptions
from regraft.graft.plan import Plan
from regraft.graft.precision import kept_in_fp32
from regraft.graft.recipes import refusal, shape_problem
from regraft.graft.sources import INSTRUCT_CONFIG, Name, ResidualSource, Source, open_tensors
from regraft.graft.tokenizer import renamed_tokens
from regraft.graft.vocabulary import Tokenizer


def extract_residual(
    base: Name,
    instruct: Name,
    out: Name,
    *,
    dtype: str = "fp32",
    allow_unrelated: bool = False,
    device: str | None = None,
    progress: Progress | None = None,
) -> Manifest:
    """Stores `instruct` minus `base` in `out`. A failure raises RegraftError, and leaves `out` as it was."""
    options = GraftOptions(save_dtype=dtype, allow_unrelated=allow_unrelated)
    with explaining_os_errors(out):
        plan = plan_residual(ResidualSource.locate(None, base, instruct, options).by_role(), options)
        return execute(plan, Path(out).expanduser(), choose_kernel(device), progress)


def plan_residual(sources: dict[str, Source], options: GraftOptions) -> Plan:
    """Plans the extraction of a residual. Raises InputError if the instruct model does not fit the base model."""
    inputs = {role: source.record() for role, source in sources.items()}
    config = sources["instruct"].model_config()
    matched = match(
        open_tensors(sources["instruct"], "instruct"),
        config,
        {"base": open_tensors(sources["base"], "base")},
        {"base": sources["base"].model_config()},
    )
    instruct, base = matched.target, matched.operands["base"]
    shared = {name: tensor for name, tensor in instruct.items() if name in base and tensor.dtype.floating}
    problems = [found for name in shared if (found := shape_problem(name, instruct[name], base[name], "base"))]
    problems += _unpaired(instruct, base, "base", extra_layers(config))
    problems += _unpaired(base, instruct, "instruct", extra_layers(config))
    if problems or not shared:
        raise refusal(
            sources["instruct"].location, problems or ["it shares no tensor with the base. Name this model's own base."]
        )
    report = Report(grafted=list(shared), tied=matched.tied, dropped=sorted({*instruct, *base} - shared.keys()))

    probes = {name: lineage.probe_pair(base[name], base[name], instruct[name]) for name in lineage.probed_names(shared)}
    base_name = sources["base"].location
    mismatch = lineage.mismatch(list(probes.values()), base_name, base_name, stored=False)
    if mismatch and not options.allow_unrelated:
        raise InputError(f"{mismatch} To extract all the same, pass --allow-unrelated.")
    report.warnings += filter(
        None, [mismatch or why_swapped(sources) or lineage.doubt(list(probes.values()), base_name)]
    )

    fp32_names = kept_in_fp32([instruct], config)
    tensors = []
    for name, tensor in shared.items():
        common = min(tensor.count, base[name].count)
        # Rows past the base's vocabulary hold the instruct model's own values.
        spans = (
            Span(0, common, Formula.ADD, (tensor, base[name]), -1.0),
            Span(common, tensor.count, Formula.COPY, (tensor,)),
        )
        dtype = F32 if name in fp32_names else SAVE_DTYPES[options.save_dtype]
        tensors.append(OutputTensor(name, dtype, tensor.shape, spans))
    about_base = {
        "rows": next((base[name].shape[0] for name in shared if is_vocabulary(name)), None),
        "instruct_fp32": sorted(fp32_names),
        "renamed_tokens": renamed_tokens(*(Tokenizer(sources[role].folder) for role in ("base", "instruct"))),
        "values": {name: probe.base for name, probe in probes.items()},
    }
    files = _chat_files(sources["instruct"].folder) | {lineage.BASE_SAMPLE: json.dumps(about_base).encode()}
    return Plan("residual", sources, inputs, options, tensors, files, report, streaming=storing_signs(base, shared))


def _unpaired(tensors: Tensors, other: Tensors, other_role: str, multi_token_layers: range) -> list[str]:
    """Returns a list with one message if the model `other` lacks weights that `tensors` has, and else an empty list.

    A whole submodule that is missing, such as a vision tower, does not count.
    """
    names = [name for name in tensors if name not in other and tensors[name].dtype.floating]
    excused = in_absent_submodules(names, other, multi_token_layers)
    names = [name for name in names if name not in excused and not is_computed_buffer(name)]
    return (
        [f"the {other_role} model lacks {few(names)}. Do the base and the instruct model belong together?"]
        if names
        else []
    )


def _chat_files(instruct: Path) -> dict[str, bytes]:
    tokenizer = Tokenizer(instruct)
    _ = tokenizer.tokens  # A damaged tokenizer is refused, not copied.
    names = {name: name for name in (GENERATION_CONFIG, *PROCESSOR_FILES)} | {CONFIG: INSTRUCT_CONFIG}
    copied = {new: read_small_file(instruct / name) for name, new in names.items() if (instruct / name).is_file()}
    files = tokenizer.files | tokenizer.template_files | copied
    return files | (code_in(instruct) if names_code(files) else {})
