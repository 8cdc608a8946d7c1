"""Writes a planned graft, residual or export. Its folder appears complete, with its manifest, or not at all."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from regraft.checkpoints.layouts.model_files import LOG_FILE
from regraft.checkpoints.weights.blocks import FileRecord, Progress, counting, record_of_bytes, record_of_file
from regraft.checkpoints.weights.compute import Computer
from regraft.checkpoints.weights.recipe import Kernel
from regraft.checkpoints.weights.writer import write_weights
from regraft.core.errors import TransientError
from regraft.core.formatting import counted, few, size_text
from regraft.core.storage import copy_synced, owning, staged, write_synced
from regraft.graft.destination import keep_edits_aside, refuse_overlap, refuse_unless_replaceable, refuse_unless_room
from regraft.graft.manifest import MANIFEST, MARKER, Manifest
from regraft.graft.plan import Plan

log = logging.getLogger(__name__)


def execute(
    plan: Plan,
    out: Path,
    kernel: Kernel,
    progress: Progress | None = None,
    make_way: Callable[[Path, Manifest], None] | None = None,
) -> Manifest:
    """Writes the graft, residual or other model that `plan` describes to the folder `out`, and returns its manifest.

    The files are first written to a temporary folder. `make_way`, if given, is called with that folder just before it
    replaces `out`. It can raise to keep `out` as it is, or move what is at `out` aside.
    """
    out = out.resolve()
    refuse_overlap(out, plan.sources)
    for line in describe(plan, few):
        log.info("%s", line)
    for warning in plan.report.warnings:
        log.warning("%s: %s", out, warning)  # One run writes many grafts, which may get the same warning.
    files: dict[str, Path | bytes] = {**plan.copied, **plan.side_files}
    new_computer = partial(Computer, kernel, plan.streaming.collector if plan.streaming else None)
    if make_way is None:
        out.parent.mkdir(parents=True, exist_ok=True)
    with owning(out):
        if make_way is None:
            refuse_unless_replaceable(out, plan.inputs.values())
        refuse_unless_room(out, plan.size)
        with staged(out) as folder:
            metadata, weight_bytes = {"format": "pt", MARKER: plan.kind}, sum(tensor.size for tensor in plan.tensors)
            with ThreadPoolExecutor(1) as beside:  # A second thread waits for the small files' fsyncs.
                small = beside.submit(_write_small_files, folder, files)
                advance = counting(weight_bytes, progress)
                records = write_weights(folder, plan.tensors, metadata, new_computer, advance) if plan.tensors else {}
            records |= small.result() | _write_small_files(folder, _last_files(plan, out))
            for role, source in plan.sources.items():
                if source.record() != plan.inputs[role]:
                    raise TransientError(
                        f"{source.location}: changed while it was read. "
                        "Wait until nothing is writing to it, and run the command again."
                    )
            created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            manifest = Manifest(plan.kind, created, plan.inputs, plan.options, records, plan.report)
            write_synced(folder / MANIFEST, manifest.to_bytes())
            if make_way:
                make_way(folder, manifest)
            # Checked again, because the swap deletes `out`, and a user may have put files there during a long graft.
            else:
                refuse_unless_replaceable(out, plan.inputs.values())
            keep_edits_aside(out)
    return manifest


def _last_files(plan: Plan, out: Path) -> dict[str, Path | bytes]:
    """Returns the files that can be made only after the weights: merge.log, and a residual's base_signs.json."""
    earlier = len(plan.report.warnings)
    files = plan.streaming.finish() if plan.streaming else {}
    for warning in plan.report.warnings[earlier:]:
        log.warning("%s: %s", out, warning)
    lines = [*describe(plan, ", ".join), *(f"warning: {warning}" for warning in plan.report.warnings)]
    return {**files, LOG_FILE: "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")}


def _write_small_files(folder: Path, files: dict[str, Path | bytes]) -> dict[str, FileRecord]:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        copy_synced(content, folder / name)
    return {
        name: record_of_bytes(content) if isinstance(content, bytes) else record_of_file(folder / name)
        for name, content in files.items()
    }


def describe(plan: Plan, join: Callable[[list[str]], str]) -> list[str]:
    """Returns the lines that describe a plan in the log. `join` turns a list of tensor names into text."""
    report, options = plan.report, plan.options
    scale = f" at scale {options.scale:g}" if plan.kind == "graft" else ""
    if options.domain_scale != 1:
        scale += f" and domain scale {options.domain_scale:g}"
    scales = {role: f", at scale {plus.scale:g}" for role, plus in options.plus_by_role.items()}
    lines = [f"{role}: {record.location}{scales.get(role, '')}" for role, record in plan.inputs.items()]
    if report.read_from:
        lines.append(f"reading {report.read_from}")
    count = counted(len(report.grafted or plan.tensors), "tensor")
    verb = {"graft": "grafting", "residual": "extracting", "export": "exporting"}.get(plan.kind)
    if verb:
        lines.append(f"{verb} {count}{scale}: {size_text(plan.size)}, {options.save_dtype}")
    elif plan.kind == "adapter":
        lines.append(f"writing the graft as an adapter: {size_text(plan.size)}")
    else:
        lines.append(f"writing back {count if plan.tensors else 'the adapter'}: {size_text(plan.size)}")
    lines += [f"partly grafted: {name}: {rows}" for name, rows in report.partly_grafted.items()]
    lines += [
        f"{key}: {values['checkpoint']} in the checkpoint, {values['instruct']} in the instruct model; "
        f"written: {values['written']}"
        for key, values in (report.settings or {}).items()
    ]
    lists = {
        "passed through": report.passed_through,
        "carried over from the instruct model": report.from_instruct,
        "tied to the embedding, and stored once": report.tied,
        "dropped": report.dropped,
        "kept in fp32": report.kept_in_fp32,
        "unrelated to the base's": report.unrelated,
    }
    return lines + [f"{label}: {join(names)}" for label, names in lists.items() if names]
