"""A run whose 1,000 checkpoints are all grafted: what a rerun and `regraft status` cost."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.released import MODULE, as_released
from benchmarks.runs import without_a_server
from benchmarks.timing import REGRAFT, in_turns, report_targets, summary, timed
from regraft import graft_checkpoint
from regraft.run.reading_back import read_back
from tests.support.models import add_checkpoint, make_family

COUNTS = (0, 250, 1000)
# Makes every Python process of the rerun note each weight file that it opens.
AUDIT = """
import os, sys
def note(event, arguments):
    if event == "open" and str(arguments[0]).endswith((".safetensors", ".bin")):
        with open(os.environ["OPENED"], "a") as file:
            print(arguments[0], file=file)
sys.addaudithook(note)
"""


def main(work):
    family, root = make_family(work), work / "run"
    root.mkdir()
    seconds = {}
    for count in COUNTS:
        for step in range(max(seconds, default=0) + 1, count + 1):
            folder = add_checkpoint(root, family, step)
            graft_checkpoint(folder, folder / "residued", **family.pair)
            read_back(root, folder.name)
        seconds[count] = summary([timed([REGRAFT, "status", root]) for _ in range(5)]).seconds
        print(f"status of {count:4} checkpoints: {seconds[count]:.2f} s")
    argv, release = [*MODULE, "status", root], as_released(work / "release")
    today, before = in_turns(timed, [argv, [*release, *argv]], 5)
    print(f"in turns with release 0.1: {today.seconds:.2f} s against {before.seconds:.2f} s")
    (work / "sitecustomize.py").write_text(AUDIT)
    (work / "opened").touch()
    env = without_a_server(work / "prefect") | {"PYTHONPATH": str(work), "OPENED": str(work / "opened")}
    rerun = timed([REGRAFT, "merge", root, "--base", family.base, "--instruct", family.instruct], env=env)
    print(f"rerun, with Prefect's first start: {rerun.seconds:.1f} s")
    with closing(sqlite3.connect(work / "prefect/prefect.db")) as database:
        (task_runs,) = database.execute("select count(*) from task_run where name != 'resolve inputs'").fetchone()
    # Retention reads the newest checkpoint's header, to know that it is whole.
    opened = [line for line in (work / "opened").read_text().splitlines() if f"checkpoint-{COUNTS[-1]}/" not in line]
    few, many = ((seconds[count] - seconds[0]) / count for count in COUNTS[1:])
    report_targets(
        [
            ("no task run for any checkpoint", task_runs, not task_runs),
            ("no weight file opened but the newest checkpoint's", len(opened), not opened),
            (
                "status's cost for each, at 1,000 against 250 (4× if it were quadratic)",
                f"{many / few:.2f}×",
                many / few < 2,
            ),
        ]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
