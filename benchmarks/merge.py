"""Eight 2 GB checkpoints through `regraft merge --cleanup`, against the plain script run eight times."""

import json
import shutil
import sys

from benchmarks.families import CHECKPOINTS, evict, family, parser_for
from benchmarks.runs import add_training_state, without_a_server
from benchmarks.timing import CONTENDERS, REGRAFT, report_targets, timed, warm


def main():
    arguments = parser_for(__doc__, ["1.9GB"]).parse_args()
    with family(arguments, "1.9GB") as work:
        plain, ours = compare(work)
    print(f"plain script, eight times: {plain:.1f} s")
    print(f"regraft merge --cleanup, with Prefect's first start: {ours:.1f} s")
    report_targets([("at least 3× faster", f"{plain / ours:.1f}×", plain >= 3 * ours)])


def compare(work):
    checkpoint, residual, root, home = (work / name for name in ("checkpoint", "residual", "merge", "merge-prefect"))
    for folder in (root, home):
        shutil.rmtree(folder, ignore_errors=True)
    folders = [root / f"checkpoint-{step}" for step in range(1, CHECKPOINTS + 1)]
    for step, folder in enumerate(folders, 1):
        add_training_state(shutil.copytree(checkpoint, folder), step)

    def read_from_disk():
        """Eight checkpoints fit only some machines' page cache, so neither side finds them there."""
        evict(*folders)
        warm(residual)

    read_from_disk()
    plain = 0
    for folder in folders:
        plain += timed(
            [sys.executable, CONTENDERS / "plain.py", work / "out", folder, residual], synced=work / "out"
        ).seconds
        shutil.rmtree(work / "out")
    read_from_disk()
    no_undo = "--set=retention.undo=none"  # The script keeps no way back either. benchmarks/undo.py times that.
    ours = timed([REGRAFT, "merge", root, "--residual", residual, "--cleanup", no_undo], env=without_a_server(home))
    states = [json.loads((folder / "residued/regraft.json").read_text())["kind"] for folder in folders]
    sources = [folder.name for folder in folders if (folder / "model.safetensors").exists()]
    assert (states, sources) == (["graft"] * CHECKPOINTS, [folders[-1].name])
    return plain, ours.seconds


if __name__ == "__main__":
    main()
