"""Times whole processes. Imports nothing heavy: a child's peak memory counts its parent's at the fork."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

REGRAFT = str(Path(sys.executable).with_name("regraft"))
CONTENDERS = Path(__file__).parent / "contenders"


@dataclass(frozen=True)
class Timing:
    seconds: float
    cpu_seconds: float
    peak_mb: float

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.cpu_seconds:.2f} s of CPU, {self.peak_mb:.0f} MB"


def timed(argv, *, synced=None, env=None):
    """Run `argv` to its end; then, still on the clock, fsync whatever it wrote under `synced`."""
    os.sync()
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, argv)), stdout=output, stderr=output, env=env)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{argv} failed:\n{output.read().decode()[-3000:]}")
        for path in synced.iterdir() if synced else ():
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        return Timing(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def summary(timings):
    """Median times, and the highest peak."""
    return Timing(
        statistics.median(timing.seconds for timing in timings),
        statistics.median(timing.cpu_seconds for timing in timings),
        max(timing.peak_mb for timing in timings),
    )


def in_turns(time_one, contenders, rounds):
    """Returns each contender's summary. They take turns, so that a machine that drifts treats all alike."""
    timings = [[time_one(contender) for contender in contenders] for _ in range(rounds)]
    return [summary(of_one) for of_one in zip(*timings, strict=True)]


def files_in(folders):
    return [path for folder in folders for path in folder.rglob("*") if path.is_file()]


def warm(*folders):
    for path in files_in(folders):
        with path.open("rb", buffering=0) as file:
            buffer = bytearray(1 << 22)
            while file.readinto(buffer):
                pass


def report_targets(targets):
    """Print each (name, figure, met), and exit with 1 if any is missed."""
    for name, figure, met in targets:
        print(f"{'met   ' if met else 'MISSED'} {name}: {figure}")
    sys.exit(0 if all(met for _, _, met in targets) else 1)
