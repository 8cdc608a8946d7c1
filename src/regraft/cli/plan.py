"""`regraft plan`: predicts a run's memory, time, cost and disk on a machine that need not be here."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from regraft.cli.common.machines import machine_named
from regraft.cli.common.terminal import print_table
from regraft.core.formatting import duration_text, size_text
from regraft.flows.config import RunConfig, assignment, load_run_config
from regraft.run.retention.settings import RetentionSettings
from regraft.tasks.preflight.planning import Planner, Way, fastest
from regraft.tasks.preflight.timing import SERVED_TOKENS_A_SECOND, UPLOAD_BYTES_A_SECOND, StageTime, Timing
from regraft.train.estimates import speed
from regraft.train.estimates.cards import Machine

Facts = dict[str, Any]


def plan(arguments: Namespace) -> None:
    machine = machine_named(arguments.gpus)
    config = load_run_config(Path(arguments.config).expanduser(), map(assignment, arguments.assignments))
    with redirect_stdout(sys.stderr):  # Libraries print as they load, and the JSON must stand alone.
        facts = _facts(config, machine)
    if arguments.json:
        print(json.dumps(facts, indent=2))
    else:
        _show(facts)


def _facts(config: RunConfig, machine: Machine) -> Facts:
    """Returns everything that `regraft plan` reports, in the form that `--json` prints."""
    planner, price = Planner.of(request := config.preflight_request()), config.train.price_per_hour
    ways = planner.ways(machine)
    cheapest, in_full = fastest(ways), fastest([way for way in ways if not way.workload.adapter])
    way = ways[0] if ways[0].fits else cheapest or ways[0]
    hours, timing = planner.hours(way), planner.timing(way)
    disk, total = timing.disk, timing.total if way.fits else StageTime(None, None)
    hours_range = [hours * factor for factor in speed.spread(way.workload)] if hours else None
    cleaning = request.retention or RetentionSettings(prune_ungrafted=not config.model.grafts)
    steps = timing.steps
    smallest, fewest = planner.smallest(), planner.smallest((machine.card.name,)) if machine.gpus else None
    return {
        "model": config.model.base,
        "parameters": planner.model.parameters,
        **_about(planner, way),
        "hours_range": hours_range,
        "cost": price * hours if price is not None and hours else None,
        "cost_range": [price * end for end in hours_range] if hours_range and price is not None else None,
        "stages": {name: _of_stage(name, stage, way) for name, stage in timing.stages.items()},
        "total_hours": total.hours,
        "total_cost": total.cost,
        "problems": [message for _, message in timing.too_large()],
        "steps": round(steps) or None,
        "tokens": round(steps * way.tokens_a_step) or None,
        "saves": disk.saves,
        "checkpoint_bytes": disk.checkpoint,
        "graft_bytes": disk.graft,
        "peak_disk_bytes": disk.peak,
        "peak_disk_bytes_with_cleanup": planner.disk(way, replace(request, retention=cleaning)).peak,
        "peak_disk_bytes_without_cleanup": planner.disk(way, replace(request, retention=None)).peak,
        "download_bytes": 2 * (planner.model.parameters * (2 if config.model.grafts else 1) + timing.other_parameters),
        "upload_bytes": disk.published,
        "backup_bytes": disk.backed_up,
        "strategies": [_about(planner, option) for option in ways],
        "cheapest": cheapest and _about(planner, cheapest),
        "cheapest_full": in_full and _about(planner, in_full),
        "smallest_machine": smallest and _about(planner, smallest),
        "fewest_gpus": fewest and _about(planner, fewest),
        "assumptions": [*planner.assumptions, *_assumptions(way, timing, price)],
    }


def _of_stage(name: str, stage: StageTime, way: Way) -> Facts:
    if name == "train" and not way.fits:
        return {"hours": None, "cost": None}
    facts: Facts = {"hours": stage.hours, "cost": stage.cost}
    if served := stage.endpoint:
        facts |= {"requests": served.requests, "tokens_in": served.tokens_in, "tokens_out": served.tokens_out}
        facts["endpoint_cost"] = served.cost
    return facts


def _about(planner: Planner, way: Way) -> Facts:
    return {
        "gpus": str(way.machine),
        "strategy": way.name,
        "fits": way.fits,
        "as_configured": not way.changes,
        "settings": [f"train.{key}={str(value).lower()}" for key, value in way.changes.items()],
        "micro_batch": way.batch.micro,
        "accumulation": way.batch.accumulation,
        "checkpointing": way.batch.checkpointing,
        "gpu_bytes": way.memory.gpu,
        "host_bytes": way.memory.host,
        "tokens_per_second": round(way.tokens_a_second) if way.fits else None,
        "hours": planner.hours(way),
    }


def _assumptions(way: Way, timing: Timing, price: float | None) -> list[str]:
    card, (low, high) = way.machine.card, speed.spread(way.workload)
    share, saving = speed.utilisation(way.workload, way.machine), size_text(speed.SAVE_BYTES_A_SECOND)
    device = f"Each {card.name} has" if way.machine.gpus else "This machine, as measured just now, has"
    lines = [
        f"{device} {size_text(card.memory)}, and reaches {share:.0%} of {card.tflops:.3g} TFLOPS.",
        f"A step has {way.tokens_a_step:,} tokens, in full sequences of {way.workload.sequence_length:,}.",
        f"The start takes {duration_text(speed.start_seconds(way.machine))}, and a save writes {saving} a second.",
        f"Training's range is {low:g} to {high:g} times the estimate.",
    ]
    if way.workload.adapter and way.changes:
        lines.append("An adapter trains as many tokens as the config has. It needs about ten times the learning rate.")
    if any(stage.endpoint for stage in timing.stages.values()):
        lines.append(f"The server writes {SERVED_TOKENS_A_SECOND} tokens a second for each request that it works on.")
    if timing.stages["upload"].hours:
        lines.append(f"Uploads send {size_text(UPLOAD_BYTES_A_SECOND)} a second, and go on beside training.")
    if price is not None:
        lines.append(f"All of the machine costs {price:g} an hour.")
    return lines


def _show(facts: Facts) -> None:
    def batch(option: Facts) -> str:
        text = f"{option['micro_batch']} × {option['accumulation']}"
        return f"{text}, checkpointing" if option["checkpointing"] else text

    def machine(option: Facts | None) -> str:
        return (
            f"{option['gpus']} with {option['strategy']}, and {size_text(option['host_bytes'])} on the host"
            if option
            else "none"
        )

    def flags(option: Facts) -> str:
        return " ".join(f"--set {setting}" for setting in option["settings"])

    def between(name: str) -> str:
        return "{:,.2f} ({:,.2f} to {:,.2f})".format(facts[name], *facts[f"{name}_range"])

    size = {name.replace("_bytes", ""): size_text(value) for name, value in facts.items() if "_bytes" in name}
    print(f"{facts['model']}, {facts['parameters']:,} parameters, on {facts['gpus']}\n")
    rows = [["strategy", "fits", "micro-batch × accumulation", "each GPU", "each host", "tokens/s", "hours"]]
    for option in facts["strategies"]:
        pace = (
            [f"{option['tokens_per_second']:,}", f"{option['hours']:,.2f}" if option["hours"] else ""]
            if option["fits"]
            else ["", ""]
        )
        sizes = [size_text(option[name]) if option[name] else "-" for name in ("gpu_bytes", "host_bytes")]
        rows.append([option["strategy"], "yes" if option["fits"] else "no", batch(option), *sizes, *pace])
    print_table(rows)
    verdict = "as the config has it" if facts["as_configured"] else f"because the config does not fit: {flags(facts)}"
    lines = [["run with", f"{facts['strategy']}, {verdict}" if facts["fits"] else "nothing fits on this machine"]]
    shown = [facts["strategy"]]
    for label, option in (("cheapest", facts["cheapest"]), ("without an adapter", facts["cheapest_full"])):
        if option and option["strategy"] not in shown:
            shown.append(option["strategy"])
            lines.append([label, f"{option['strategy']}: {flags(option) or 'as the config has it'}"])
    lines += [["does not fit", problem] for problem in facts["problems"]]
    if facts["hours"]:
        lines.append(
            ["training hours", f"{between('hours')}, for {facts['tokens']:,} tokens in {facts['steps']:,} steps"]
        )
        lines.append(["training cost", between("cost") if facts["cost_range"] else "set train.price_per_hour"])
    elif facts["fits"]:
        lines.append(["training hours", "the data's size is not known here: set train.tokens or max_steps"])
    at_least = "" if facts["saves"] else "at least "
    lines += [
        [
            "peak disk",
            f"{at_least}{size['peak_disk_without_cleanup']}, or {size['peak_disk_with_cleanup']} with clean-up",
        ],
        ["download", f"about {size['download']} of models, on top of that"],
        ["upload", f"with `publish`, {at_least}{size['upload']} of grafts, and up to {size['backup']} of backup"],
        ["smallest machine" if facts["gpus"] != "cpu" else "smallest GPU machine", machine(facts["smallest_machine"])],
    ]
    if facts["gpus"] != "cpu":
        lines.append(["with this card", machine(facts["fewest_gpus"])])
    print()
    print_table(lines)
    if facts["fits"]:
        print()
        _show_stages(facts)
    print("\nIt assumes:", *facts["assumptions"], sep="\n  ")


def _show_stages(facts: Facts) -> None:
    rows, whole = [["stage", "time", "cost", ""]], {"hours": facts["total_hours"], "cost": facts["total_cost"]}
    for name, stage in (facts["stages"] | {"the whole job": whole}).items():
        if stage["hours"] != 0:
            time = "not known" if stage["hours"] is None else duration_text(3600 * stage["hours"])
            served = "{requests:,} requests, with {tokens_in:,} tokens in and {tokens_out:,} out"
            note = served.format(**stage) if "requests" in stage else ""
            rows.append([name, time, "" if stage["cost"] is None else f"{stage['cost']:,.2f}", note])
    print_table(rows)
