"""Three checkpoints and two residuals, against the floor and against mergekit: `make bench-blend`."""

import json
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

from benchmarks.families import FLOORS, family, parser_for, timed_with_cache
from benchmarks.graft import against_the_floor
from benchmarks.timing import CONTENDERS, report_targets

CHECKPOINTS = ("checkpoint", "checkpoint-2", "checkpoint-3")
DOMAIN_SCALE, SAFETY_SCALE = 0.7, 0.5
MOST_TIMES_THE_FLOOR = {"warm": 1.2, "cold": 1.15}


def blend(folder, form):
    """Its inputs, and its arguments."""
    checkpoints = [folder / name for name in CHECKPOINTS]
    if form == "stored":
        main, further = folder / "residual", folder / "safety-residual"
        options = ["--residual", main, "--plus-residual", f"{further}={SAFETY_SCALE}"]
        return [*checkpoints, main, further], [*checkpoints, *options]
    base, instruct, further = (folder / name for name in ("base", "instruct", "safety"))
    options = ["--base", base, "--instruct", instruct, "--plus-model", f"{further}={SAFETY_SCALE}"]
    return [*checkpoints, base, instruct, further], [*checkpoints, *options, "--domain-scale", DOMAIN_SCALE]


def beside_mergekit(folder, peers, ours):
    """`folder/out` holds our blend of the models."""
    weights = dict.fromkeys(CHECKPOINTS, DOMAIN_SCALE / len(CHECKPOINTS)) | {"instruct": 1, "safety": SAFETY_SCALE}
    recipe = {"merge_method": "task_arithmetic", "dtype": "float32", "out_dtype": "bfloat16"}
    recipe["models"] = [{"model": str(folder / name), "parameters": {"weight": each}} for name, each in weights.items()]
    (folder / "mergekit.yaml").write_text(json.dumps(recipe | {"base_model": str(folder / "base")}))
    argv = [peers / "bin/mergekit-yaml", folder / "mergekit.yaml", folder / "theirs"]
    theirs = timed_with_cache(argv, "warm", blend(folder, "models")[0], folder / "theirs")
    compare = [sys.executable, CONTENDERS / "compare.py", folder / "out", folder / "theirs"]
    share, beyond = map(float, subprocess.check_output(compare).split())
    shutil.rmtree(folder / "theirs")
    ratio = theirs.seconds / ours.seconds
    return [
        ("faster than mergekit", f"{ratio:.1f}×; it takes {theirs}", ratio > 1),
        ("mergekit's values, but for rounding", f"{share:.3%} differ, {beyond:.0f} by more", beyond == 0),
    ]


def main():
    parser = parser_for(__doc__, ["1.9GB"])
    parser.add_argument(
        "--peers", type=Path, help="an environment with mergekit; else it is left out. It is timed warm"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--caches", nargs="+", default=[*FLOORS], choices=FLOORS)
    arguments, targets = parser.parse_args(), []
    for name in arguments.models:
        with family(arguments, name, blend=True) as folder:
            ours = {}
            for form, cache in product(("stored", "models"), arguments.caches):
                least, ours[form, cache] = against_the_floor(folder, *blend(folder, form), cache, arguments.rounds)
                print(name, form, cache, f"regraft {ours[form, cache]}; the floor {least}", flush=True)
                ratio, most = ours[form, cache].seconds / least.seconds, MOST_TIMES_THE_FLOOR[cache]
                targets.append((f"{name}, {form}, {cache}: at most {most}× the floor", f"{ratio:.2f}×", ratio <= most))
            peak = max(each.peak_mb for each in ours.values())
            targets.append((f"{name}: under 200 MB", f"{peak:.0f} MB", peak < 200))
            if arguments.peers and "warm" in arguments.caches:
                targets += beside_mergekit(folder, arguments.peers, ours["models", "warm"])
    report_targets(targets)


if __name__ == "__main__":
    main()
