"""One graft, against the floor, release 0.1 and three peers, for four models: `make bench-graft`."""

import json
import shutil
import sys
from itertools import product
from pathlib import Path

from benchmarks.families import FLOORS, evict, family, floor, parser_for, timed_with_cache
from benchmarks.released import MODULE, as_released
from benchmarks.timing import CONTENDERS, REGRAFT, in_turns, report_targets, summary, timed

ROLES = {"stored": ["residual"], "pair": ["base", "instruct"]}
MOST_TIMES_THE_FLOOR = {"1.9GB": 1.3, "7GB": 1.15, "30000-tensors": 1.15}


def plain_graft(folder, form):
    """Its inputs, and its arguments."""
    options = [word for role in ROLES[form] for word in (f"--{role}", folder / role)]
    return [folder / role for role in ("checkpoint", *ROLES[form])], [folder / "checkpoint", *options]


def against_the_floor(folder, inputs, arguments, cache, rounds, plain=None):
    """The floor's timing and regraft's. The floor reads `plain`, or else the inputs."""
    out, plain = folder / "out", plain or inputs
    evict(*(path.parent for path in folder.glob("*/model.safetensors") if path.parent not in (*inputs, *plain)))
    way = min(FLOORS[cache], key=lambda way: timed_with_cache(floor(way, out, plain), cache, plain, out).seconds)
    contenders = [(floor(way, out, plain), plain), ([REGRAFT, "graft", *arguments, "--out", out], inputs)]
    return in_turns(lambda contender: timed_with_cache(contender[0], cache, contender[1], out), contenders, rounds)


def against_the_release(folder, inputs, arguments, release, rounds):
    """Today's warm time and release 0.1's. The two take turns."""
    argv = [*MODULE, "graft", *arguments, "--out", out := folder / "out"]
    return in_turns(lambda version: timed_with_cache([*version, *argv], "warm", inputs, out), [[], release], rounds)


def peers_of(name, folder, peers):
    """Each one's name, inputs, target and command. The first two hold the model in fp32, so 7 GB would not fit."""
    out, recipe, inputs = folder / "out", folder / "mergekit.yaml", [folder / "checkpoint", folder / "residual"]
    if name == "1.9GB":
        yield "a plain script", "stored", 5, [sys.executable, CONTENDERS / "plain.py", out, *inputs]
        yield "residuals", "stored", 3, [peers / "bin/python", CONTENDERS / "residuals_package.py", out, *inputs]
    if name == "7GB":
        models = [{"model": str(folder / role), "parameters": {"weight": 1}} for role in ("checkpoint", "instruct")]
        settings = {"merge_method": "task_arithmetic", "dtype": "float32", "out_dtype": "bfloat16"}
        recipe.write_text(json.dumps({**settings, "base_model": str(folder / "base"), "models": models}))
        yield "mergekit", "pair", 6, [peers / "bin/mergekit-yaml", recipe, out]


def plot(ratios, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3), dpi=130, layout="constrained")
    axes, names = figure.subplots(), list(dict.fromkeys(name for name, *_ in ratios))
    for index, (case, colour) in enumerate(
        zip(product(ROLES, FLOORS), ("#2166ac", "#92c5de", "#e08214", "#fdd9a5"), strict=True)
    ):
        places = [place + 0.2 * index - 0.3 for place in range(len(names))]
        bars = axes.bar(places, [ratios[name, *case] for name in names], 0.19, color=colour, label=", ".join(case))
        axes.bar_label(bars, fmt="%.2f", fontsize=7)
    axes.axhline(1.15, color="#555555", linestyle=":", zorder=0, label="1.15")
    axes.set(xticks=range(len(names)), xticklabels=names, ylabel="regraft's time / the floor's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=5, frameon=False, fontsize=8)
    figure.savefig(path)


def main():
    parser = parser_for(__doc__, ["0.7GB", *MOST_TIMES_THE_FLOOR])
    parser.add_argument("--peers", type=Path, help="an environment with mergekit and residuals; else they are left out")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, ratios = parser.parse_args(), {}
    seconds = summary([timed([REGRAFT, "--help"]) for _ in range(10)]).seconds
    targets = [("--help: under 0.3 s", f"{seconds:.2f} s", seconds < 0.3)]
    for name in arguments.models:
        with family(arguments, name) as folder:
            ours = {}
            for case in product(ROLES, FLOORS):
                least, ours[case] = against_the_floor(folder, *plain_graft(folder, case[0]), case[1], arguments.rounds)
                ratio = ratios[name, *case] = ours[case].seconds / least.seconds
                print(name, *case, f"regraft {ours[case]}; the floor {least}", flush=True)
                if most := MOST_TIMES_THE_FLOOR.get(name):
                    targets.append(
                        (f"{name}, {', '.join(case)}: at most {most}× the floor", f"{ratio:.2f}×", ratio <= most)
                    )
            release = as_released(arguments.work.resolve() / "release")
            today, before = against_the_release(folder, *plain_graft(folder, "pair"), release, arguments.rounds)
            print(name, f"pair warm regraft {today}; release 0.1 {before}", flush=True)
            ratio = today.seconds / before.seconds
            targets.append((f"{name}: within 10% of release 0.1, or faster", f"{ratio:.2f}×", ratio <= 1.1))
            peak = max(each.peak_mb for each in ours.values())
            targets.append((f"{name}: under 300 MB", f"{peak:.0f} MB", peak < 300))
            for peer, form, wanted, argv in peers_of(name, folder, arguments.peers) if arguments.peers else ():
                inputs, _ = plain_graft(folder, form)
                theirs = summary([timed_with_cache(argv, "warm", inputs, folder / "out") for _ in range(2)])
                print(name, peer, theirs, flush=True)
                ratio = theirs.seconds / ours[form, "warm"].seconds
                targets.append((f"{name}: at least {wanted}× faster than {peer}", f"{ratio:.1f}×", ratio >= wanted))
            shutil.rmtree(folder / "out")
    plot(ratios, arguments.work / "graft.png")
    report_targets(targets)


if __name__ == "__main__":
    main()
