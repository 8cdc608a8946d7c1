"""The undo record: its size for a model that was really trained, and the time and memory of writing and using it."""

import json
import shutil
import subprocess
import sys
from functools import partial

from benchmarks.families import CHECKPOINTS, FLOORS, evict, family, floor, parser_for, timed_with_cache
from benchmarks.released import MODULE, as_released
from benchmarks.runs import add_training_state, without_a_server
from benchmarks.timing import REGRAFT, in_turns, report_targets, timed, warm
from benchmarks.training import MODEL, write_config

SPARE_MB = 50
STEPS = 20
MOST_TIMES_NO_RECORD = 1.5
CHECKPOINT_IN = {"bf16": "checkpoint", "fp32": "checkpoint-fp32"}
TO_BF16 = """import sys; from safetensors.torch import load_file, save_file
save_file({name: each.bfloat16() for name, each in load_file(sys.argv[1]).items()}, sys.argv[1], {"format": "pt"})"""
# As PYTHON_BIN: each child of a merge notes its peak memory.
INTERPRETER = """#!{python}
import resource, runpy, sys
if sys.argv[2] == "-m":
    del sys.argv[:3]
    runpy.run_module(sys.argv[0], run_name="__main__")
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6, file=open({peaks!r}, "a"), flush=True)
"""


def record_shares(work):
    """The record over the checkpoint's weights. Not every CPU can train in bf16, so those are the fp32 ones, rounded
    as a mixed-precision trainer saves them."""
    pair, trained = ["--base", MODEL, "--instruct", f"{MODEL}-Instruct"], work / "trained"
    arguments = {"max_steps": STEPS + 1, "save_steps": STEPS, "learning_rate": 1e-4, "per_device_train_batch_size": 2}
    if not trained.exists():
        config = write_config(trained, MODEL, 128, arguments)
        subprocess.run([REGRAFT, "train", config], check=True, env=without_a_server(work / "prefect"))
    for dtype, undo in (("bf16", "rounded"), ("fp32", "rounded"), ("fp32", "exact")):
        root = shutil.copytree(trained / "run", work / "copy")
        folder = root / f"checkpoint-{STEPS}"
        if dtype == "bf16":
            subprocess.run([sys.executable, "-c", TO_BF16, folder / "model.safetensors"], check=True)
        size = (folder / "model.safetensors").stat().st_size
        for checkpoint in root.glob("checkpoint-*"):  # Clean-up waits until a newer checkpoint has been grafted.
            timed([REGRAFT, "graft", checkpoint, "--out", checkpoint / "residued", *pair])
        timed([REGRAFT, "clean", root, f"--set=retention.undo={undo}"])
        status = json.loads(subprocess.check_output([REGRAFT, "status", root, "--json"]))
        assert status["checkpoints"][0]["state"] == "final"
        yield dtype, undo, status["checkpoints"][0]["undo_bytes"] / size
        shutil.rmtree(root)


def new_run(folder, count, dtype="bf16"):
    root = folder / "undo"
    shutil.rmtree(root, ignore_errors=True)
    for step in range(1, count + 1):
        add_training_state(shutil.copytree(folder / CHECKPOINT_IN[dtype], root / f"checkpoint-{step}"), step)
    evict(*root.iterdir())
    warm(folder / "base", folder / "instruct")
    return root


def merges(folder, pair, dtype, count, rounds):
    """Times the merge of `count` checkpoints with exact records, with none, and with release 0.1's, in turns."""
    ways = [([], "exact"), ([], "none"), (as_released(folder / "release"), "exact")]

    def one(version, undo):
        flags = ["--cleanup", f"--set=retention.undo={undo}"]
        argv = [*version, *MODULE, "merge", new_run(folder, count, dtype), *pair, *flags]
        return timed(argv, env=without_a_server(folder / "prefect"))

    if not (folder / "prefect").exists():  # Prefect's very first start is slower than the later ones.
        timed([REGRAFT, "merge", new_run(folder, 1), *pair], env=without_a_server(folder / "prefect"))
    return in_turns(lambda way: one(*way), ways, rounds)


def merge_targets(name, folder, pair, arguments):
    count = arguments.checkpoints
    for dtype in arguments.dtypes:
        if not (folder / CHECKPOINT_IN[dtype]).exists():
            subprocess.run([sys.executable, "-m", "benchmarks.models", name, folder, dtype], check=True)
        recording, plain, released = merges(folder, pair, dtype, count, arguments.rounds)
        shutil.rmtree(folder / "undo")
        print(name, f"{count} {dtype} checkpoints: merge with records {recording}; without {plain}", flush=True)
        print(f"release 0.1, with records: {released}", flush=True)
        ratio = recording.seconds / plain.seconds
        target = f"{name}, {dtype}: merge --cleanup within {MOST_TIMES_NO_RECORD}× `undo: none`"
        yield target, f"{ratio:.2f}×", ratio <= MOST_TIMES_NO_RECORD


def peak_of_children(folder, *arguments):
    python, peaks = folder / "python", folder / "peaks"
    python.write_text(INTERPRETER.format(python=sys.executable, peaks=str(peaks)))
    python.chmod(0o755)
    peaks.write_text("")
    timed([REGRAFT, "merge", *arguments], env=without_a_server(folder / "prefect") | {"PYTHON_BIN": str(python)})
    return max(map(float, peaks.read_text().split()))


def one_checkpoint(folder, pair, rounds):
    """Peak memory, ours and a graft's; and for each state of the cache, the floor's timing and an ungraft's."""
    root, out = new_run(folder, 2), folder / "out"
    checkpoint = root / "checkpoint-1"
    graft, ungrafts = timed([REGRAFT, "graft", checkpoint, "--out", checkpoint / "residued", *pair]), {}
    grafting, cleaning = (peak_of_children(folder, root, *pair, *flags) for flags in ([], ["--cleanup"]))
    inputs = [checkpoint / "residued", folder / "base", folder / "instruct"]
    for cache, ways in FLOORS.items():
        way = min(ways, key=lambda way: timed_with_cache(floor(way, out, inputs), cache, inputs, out).seconds)
        contenders = [floor(way, out, inputs), [REGRAFT, "ungraft", checkpoint, "--out", out]]
        ungrafts[cache] = in_turns(partial(timed_with_cache, cache=cache, inputs=inputs, out=out), contenders, rounds)
    for each in (root, out):
        shutil.rmtree(each)
    peaks = {"clean-up's child": (cleaning, grafting), "ungraft": (ungrafts["warm"][1].peak_mb, graft.peak_mb)}
    return peaks, ungrafts


def main():
    parser = parser_for(__doc__, ["0.7GB", "1.9GB", "7GB", "30000-tensors"])
    parser.add_argument("--parts", nargs="+", default=(parts := ["size", "ungraft", "merge"]), choices=parts)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtypes", nargs="+", default=[*CHECKPOINT_IN], choices=CHECKPOINT_IN, help="to merge")
    parser.add_argument("--checkpoints", type=int, default=CHECKPOINTS, help="how many to merge")
    arguments, targets = parser.parse_args(), []
    for dtype, undo, share in record_shares(arguments.work) if "size" in arguments.parts else ():
        print(f"{dtype}, undo {undo}: the record is {share:.1%} of the weights", flush=True)
        if dtype == "bf16":
            targets.append(("the record is at most 10% of a bf16 checkpoint", f"{share:.1%}", share <= 0.1))
    # A merge takes long, so only one model is merged: the 1.9 GB one if it is named, and else the first.
    merged = "1.9GB" if "1.9GB" in arguments.models else arguments.models[0]
    for name in arguments.models:
        is_merged = "merge" in arguments.parts and name == merged
        if not (is_merged or "ungraft" in arguments.parts):
            continue
        with family(arguments, name) as folder:
            pair = ["--base", folder / "base", "--instruct", folder / "instruct"]
            if "ungraft" in arguments.parts:
                peaks, ungrafts = one_checkpoint(folder, pair, arguments.rounds)
                for cache, (least, ours) in ungrafts.items():
                    print(name, cache, f"ungraft {ours}; the floor {least}", flush=True)
                    ratio = ours.seconds / least.seconds
                    targets.append((f"{name}, {cache}: ungraft within 1.5× the floor", f"{ratio:.2f}×", ratio <= 1.5))
                for what, (ours, grafts) in peaks.items():
                    figure, is_met = f"{ours:.0f} against {grafts:.0f}", ours <= grafts + SPARE_MB
                    targets.append((f"{name}: {what} within {SPARE_MB} MB of a graft's", figure, is_met))
            if is_merged:
                targets += merge_targets(name, folder, pair, arguments)
    report_targets(targets)


if __name__ == "__main__":
    main()
