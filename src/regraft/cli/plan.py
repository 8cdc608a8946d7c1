"""`regraft plan`: predicts a run's memory, time, cost and disk on GPUs that need not be here."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from regraft.cli.common.terminal import print_table
from regraft.core.formatting import size_text
from regraft.flows.config import RunConfig, assignment, load_run_config
from regraft.run.retention.settings import RetentionSettings
from regraft.tasks.preflight.planning import Planner, Way, fastest
from regraft.train.estimates import speed
from regraft.train.estimates.cards import Machine, parse_machine

Facts = dict[str, Any]


def plan(arguments: Namespace) -> None:
    machine = parse_machine(arguments.gpus)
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
    fitting = [option for option in ways if option.fits]
    way = ways[0] if ways[0].fits or not fitting else fastest(fitting)
    hours, disk = planner.hours(way) if way.fits else None, planner.disk(way)
    hours_range = [hours * factor for factor in speed.spread(way.workload)] if hours else None
    cleaning = request.retention or RetentionSettings(prune_ungrafted=not config.model.grafts)
    steps = planner.steps(way)
    smallest, fewest = planner.smallest(), planner.smallest((machine.card.name,))
    return {
        "model": config.model.base,
        "parameters": planner.model.parameters,
        **_about(planner, way),
        "hours_range": hours_range,
        "cost": price * hours if price is not None and hours else None,
        "cost_range": [price * end for end in hours_range] if hours_range and price is not None else None,
        "steps": round(steps) or None,
        "tokens": round(steps * way.tokens_a_step) or None,
        "saves": disk.saves,
        "checkpoint_bytes": disk.checkpoint,
        "graft_bytes": disk.graft,
        "peak_disk_bytes": disk.peak,
        "peak_disk_bytes_with_cleanup": planner.disk(way, replace(request, retention=cleaning)).peak,
        "peak_disk_bytes_without_cleanup": planner.disk(way, replace(request, retention=None)).peak,
        "download_bytes": 2 * planner.model.parameters * (2 if config.model.grafts else 1),
        "upload_bytes": disk.published,
        "backup_bytes": disk.backed_up,
        "strategies": [_about(planner, option) for option in ways],
        "smallest_machine": smallest and _about(planner, smallest),
        "fewest_gpus": fewest and _about(planner, fewest),
        "assumptions": [*planner.assumptions, *_assumptions(way, price)],
    }


def _about(planner: Planner, way: Way) -> Facts:
    return {
        "gpus": str(way.machine),
        "strategy": way.name,
        "fits": way.fits,
        "as_configured": way.is_configured,
        "micro_batch": way.batch.micro,
        "accumulation": way.batch.accumulation,
        "checkpointing": way.batch.checkpointing,
        "gpu_bytes": way.memory.gpu,
        "host_bytes": way.memory.host,
        "tokens_per_second": round(way.tokens_a_second) if way.fits else None,
        "hours": planner.hours(way) if way.fits else None,
    }


def _assumptions(way: Way, price: float | None) -> list[str]:
    card, (low, high) = way.machine.card, speed.spread(way.workload)
    share, saving = speed.utilisation(way.workload, way.machine), size_text(speed.SAVE_BYTES_A_SECOND)
    return [
        f"Each {card.name} has {size_text(card.memory)}, and reaches {share:.0%} of {card.tflops:g} TFLOPS.",
        f"A step has {way.tokens_a_step:,} tokens, in full sequences of {way.workload.sequence_length:,}.",
        f"The start takes {speed.START_SECONDS // 60} minutes, and a save writes {saving} a second.",
        f"The range is {low:g} to {high:g} times the estimate.",
        "Writing texts, scoring, tuning and the last upload come on top.",
        *([f"All of the machine costs {price:g} an hour."] if price is not None else []),
    ]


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
        sizes = [size_text(option[name]) for name in ("gpu_bytes", "host_bytes")]
        rows.append([option["strategy"], "yes" if option["fits"] else "no", batch(option), *sizes, *pace])
    print_table(rows)
    strategy, _, offload = facts["strategy"].partition("+")
    advice = (
        f"--set train.strategy={strategy} --set train.offload={str(bool(offload)).lower()} --set train.auto_tune=true"
    )
    verdict = (
        "as the config has it" if facts["as_configured"] else f"because the config's strategy does not fit: {advice}"
    )
    lines = [["run with", f"{facts['strategy']}, {verdict}" if facts["fits"] else "nothing fits on these GPUs"]]
    if facts["hours"]:
        lines.append(["hours", f"{between('hours')}, for {facts['tokens']:,} tokens in {facts['steps']:,} steps"])
        lines.append(["cost", between("cost") if facts["cost_range"] else "set train.price_per_hour"])
    elif facts["fits"]:
        lines.append(["hours", "the data's size is not known here: set train.tokens or max_steps"])
    at_least = "" if facts["saves"] else "at least "
    lines += [
        [
            "peak disk",
            f"{at_least}{size['peak_disk_without_cleanup']}, or {size['peak_disk_with_cleanup']} with clean-up",
        ],
        ["download", f"about {size['download']} of models, on top of that"],
        ["upload", f"{at_least}{size['upload']} to publish, and up to {size['backup']} to back up"],
        ["smallest machine", machine(facts["smallest_machine"])],
        ["with this card", machine(facts["fewest_gpus"])],
    ]
    print()
    print_table(lines)
    print("\nIt assumes:", *facts["assumptions"], sep="\n  ")
