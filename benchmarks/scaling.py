"""The flow's own CPU for each graft, among 10 and among 10,000 pending checkpoints: `make bench-scaling`.

The large run is stopped after GRAFTS of them. Its first scan, which is made once, is given apart.
"""

import os
import shutil
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.timing import report_targets
from regraft.core.process.ports import free_port
from regraft.tasks.servers import api_url, embedded_command, serving
from tests.support.commands import Started
from tests.support.models import add_checkpoint, make_family

COUNTS, GRAFTS = (10, 1000, 10_000), 400


def make_run(root, family, count):
    first = add_checkpoint(root, family, 1)
    for step in range(2, count + 1):
        folder = shutil.copytree(first, root / f"checkpoint-{step}", copy_function=os.link)
        (folder / "trainer_state.json").unlink()
        (folder / "trainer_state.json").write_text(f'{{"global_step": {step}}}')


def measure(root, family, server, grafts):
    """CPU seconds until the first graft is verified, and for each of the next."""
    command = Started("regraft", "merge", root, "--residual", family.residual, env={"PREFECT_API_URL": server})
    flow, seconds = psutil.Process(command.process.pid), []
    for count in (1, grafts):
        while command.output.count(" is verified") < count:
            assert command.process.poll() is None, command.output
            time.sleep(0.05)
        seconds.append(sum(flow.cpu_times()[:2]))
    command.process.terminate()
    command.finish(None, linger=20)
    return seconds[0], (seconds[1] - seconds[0]) / (grafts - 1)


def main(work):
    family, port, each = make_family(work), free_port(), {}
    os.environ["PREFECT_HOME"] = str(work / "prefect")
    with serving(embedded_command(port), port, work / "prefect"):
        for count in COUNTS:
            make_run(work / f"run-{count}", family, count)
            grafts = GRAFTS if count == COUNTS[-1] else min(count - 1, 60)
            start, each[count] = measure(work / f"run-{count}", family, api_url(port), grafts)
            print(
                f"{count:6} pending: {1000 * each[count]:.0f} ms for each of {grafts}, after {start:.1f} s", flush=True
            )
    ratio = each[COUNTS[-1]] / each[COUNTS[0]]
    return [("the flow's CPU for each graft, 10,000 against 10: at most 2×", f"{ratio:.2f}×", ratio <= 2)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        targets = main(Path(folder))
    report_targets(targets)
