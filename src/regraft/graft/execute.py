"""Carries out a plan: the output appears complete, with its manifest, or not at all."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from regraft.checkpoints.model_files import LOG_FILE
from regraft.errors import PassingError
from regraft.graft.destination import refuse_overlap, refuse_unless_replaceable, refuse_unless_room
from regraft.graft.manifest import MANIFEST, MARKER, Manifest
from regraft.graft.plan import Plan
from regraft.storage import owning, staged, write_synced
from regraft.weights.blocks import FileRecord, Progress, counting, record_of_bytes
from regraft.weights.recipe import Kernel
from regraft.weights.writer import write_weights
from regraft.wording import counted, few, size_text

log = logging.getLogger(__name__)


def execute(
    plan: Plan,
    out: Path,
    kernel: Kernel,
    progress: Progress | None = None,
    make_way: Callable[[Path], None] | None = None,
) -> Manifest:
    """Write the plan's output to `out`. `make_way` may move what is there aside, just before the swap."""
    out = out.resolve()
    refuse_overlap(out, plan.sources)
    for line in describe(plan, few):
        log.info("%s", line)
    for warning in plan.report.warnings:
        log.warning("%s", warning)
    log_lines = [*describe(plan, ", ".join), *(f"warning: {warning}" for warning in plan.report.warnings)]
    files = plan.side_files | {LOG_FILE: "".join(f"{line}\n" for line in log_lines).encode(errors="backslashreplace")}
    if make_way is None:
        out.parent.mkdir(parents=True, exist_ok=True)
    with owning(out):
        if make_way is None:
            refuse_unless_replaceable(out)
        refuse_unless_room(out, plan.size)
        with staged(out) as folder:
            metadata, weight_bytes = {"format": "pt", MARKER: plan.kind}, sum(tensor.size for tensor in plan.tensors)
            with ThreadPoolExecutor(1) as beside:  # Each small file's fsync is mostly a wait.
                small = beside.submit(_write_small_files, folder, files)
                records = write_weights(folder, plan.tensors, metadata, kernel, counting(weight_bytes, progress))
            records |= small.result()
            for role, source in plan.sources.items():
                if source.record() != plan.inputs[role]:
                    raise PassingError(f"{source.location}: changed while it was read. Wait until it is written.")
            created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            manifest = Manifest(plan.kind, created, plan.inputs, plan.options, records, plan.report)
            write_synced(folder / MANIFEST, manifest.to_bytes())
            # Again, because the swap deletes what is there, and a long graft leaves time to put something there.
            (make_way or refuse_unless_replaceable)(out)
    return manifest


def _write_small_files(folder: Path, files: dict[str, bytes]) -> dict[str, FileRecord]:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        write_synced(folder / name, content)
    return {name: record_of_bytes(content) for name, content in files.items()}


def describe(plan: Plan, join: Callable[[list[str]], str]) -> list[str]:
    report, options = plan.report, plan.options
    scale = f" at scale {options.scale:g}" if plan.kind == "graft" else ""
    lines = [f"{role}: {record.location}" for role, record in plan.inputs.items()]
    lines += [f"reading {report.read_from}"] * bool(report.read_from)
    count = counted(len(report.grafted or plan.tensors), "tensor")
    verb = {"graft": "grafting", "residual": "extracting", "export": "exporting"}[plan.kind]
    lines.append(f"{verb} {count}{scale}: {size_text(plan.size)}, {options.save_dtype}")
    lines += [f"partly grafted: {name}: {rows}" for name, rows in report.partly_grafted.items()]
    lists = {
        "passed through": report.passed_through,
        "carried over from the instruct model": report.from_instruct,
        "tied to the embedding, and stored once": report.tied,
        "dropped": report.dropped,
        "kept in fp32": report.kept_in_fp32,
    }
    return lines + [f"{label}: {join(names)}" for label, names in lists.items() if names]
