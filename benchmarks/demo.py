"""The demo after its set-up, beside release 0.1's: `make bench-demo`. Each starts with empty caches."""

import argparse
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.quality import BASE, INSTRUCT
from benchmarks.released import REPOSITORY, as_released
from benchmarks.runs import with_own_cache, without_a_server
from benchmarks.timing import report_targets

ANSWERS = re.compile(r"the documents: +(.*)\n(?:.*\n){2} +the graft: +(.*)")


def demo(version, folder):
    """Returns the demo's seconds, and whether each answer is right. Its output goes to demo.log, with the times."""
    env, started = with_own_cache(without_a_server(folder / "prefect"), folder / "cache"), time.monotonic()
    argv, lines = [*version, sys.executable, folder / "scripts/demo.py", BASE, INSTRUCT], []
    with (
        subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process,
        (folder / "demo.log").open("w", buffering=1) as log,
    ):
        for line in process.stdout:
            lines.append(line)
            log.write(f"{time.monotonic() - started:4.0f} {line}")
    if process.returncode:
        sys.exit(f"The demo failed. See {folder / 'demo.log'}")
    answers = ANSWERS.findall("".join(lines))
    return time.monotonic() - started, [right.casefold() in reply.casefold() for right, reply in answers]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/demos"), help="needs 5 GB, and must not exist")
    (work := parser.parse_args().work.resolve()).mkdir(parents=True)
    for name in ("scripts", "configs"):
        shutil.copytree(REPOSITORY / name, work / "today" / name)
    seconds, marks = demo([], work / "today")
    print(f"today: {seconds:.0f} s, and {sum(marks)} of {len(marks)} right", flush=True)
    before, marks_before = demo(as_released(work / "released"), work / "released")
    print(f"released: {before:.0f} s, and {sum(marks_before)} of {len(marks_before)} right")
    report_targets(
        [
            ("2.5× as fast", f"{before / seconds:.2f}×", before >= 2.5 * seconds),
            ("every answer is right", f"{sum(marks)} of {len(marks)}", bool(marks) and all(marks)),
        ]
    )
