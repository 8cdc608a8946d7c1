"""The fault campaign: real `regraft merge --cleanup` processes meet faults at random points. Nothing may be lost.

Each round puts several faults in a row on one run's folder, checks it after each, and then lets one run finish.
"""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.forked import Forked
from benchmarks.timing import report_targets
from regraft import RegraftError, verify_output
from regraft.process.ports import free_port
from regraft.tasks.servers import api_url, embedded_command, serving
from tests.support.commands import Started
from tests.support.models import add_checkpoint, assert_same, expected_graft, flip_byte, make_family, snapshot, weights

FAULTS = ("kill child", "kill flow", "disk full", "flipped byte", "two merges", "vanishes", "still written")
CHILDREN = "regraft.process.calls"
# As PYTHON_BIN: if the file `armed` is there, the first child to make that many changes to the disk meets the fault.
INTERPRETER = """#!{python}
import os, runpy, sys
if sys.argv[2] == "-m":
    arm = runpy.run_path({faults!r})["arm"]
    def countdown(left):
        yield from range(left, 1, -1)
        try:
            os.remove({armed!r})
        except FileNotFoundError:
            return
        yield 1
    try:
        fault, change = open({armed!r}).read().split()
        arm(fault, countdown(int(change)))
    except FileNotFoundError:
        pass
    runpy.run_module(sys.argv[3], run_name="__main__")
"""


class Round:
    def __init__(self, folder, family, server, seed, start):
        self.root, self.armed, self.family = folder / "run", folder / "armed", family
        self.random, self.step = random.Random(seed), 0
        self.sources, self.grafts, self.start = {}, {}, start
        python = folder / "python"
        faults = str(Path(__file__).parents[1] / "tests/support/faults.py")
        python.write_text(INTERPRETER.format(python=sys.executable, faults=faults, armed=str(self.armed)))
        python.chmod(0o755)
        self.env = {"PREFECT_API_URL": server, "PYTHON_BIN": python, "RETRY_COOLDOWN_SECONDS": 0}

    def save(self):
        self.step += 1
        folder = add_checkpoint(self.root, self.family, self.step)
        (folder / "notes.txt").write_text("the user's own")
        self.sources[folder], self.grafts[folder] = snapshot(folder), expected_graft(folder, **self.family.pair)
        return folder

    def merge(self, *flags):
        pair = ["--base", self.family.base, "--instruct", self.family.instruct]
        retries = f"merge.retries={self.random.randrange(2)}"
        return self.start("regraft", "merge", self.root, *pair, "--cleanup", "--set", retries, *flags, env=self.env)

    def pause_into(self, command, longest):
        """Waits until the flow is at work, and then a random while."""
        command.wait_until(lambda: "clean-up is on" in command.output or command.process.poll() is not None)
        time.sleep(self.random.uniform(0, longest))

    def suffer(self, fault):
        """Whether the fault struck while the merge was at work."""
        older = self.save() if fault in ("flipped byte", "vanishes") else None
        newest = self.save()
        if fault in ("kill child", "disk full"):
            kind = "kill" if fault == "kill child" else self.random.choice(["ENOSPC", "EDQUOT"])
            self.armed.write_text(f"{kind} {self.random.randint(1, 26 if kind == 'kill' else 13)}")
            self.merge().finish(None)
            struck = not self.armed.exists()
            self.armed.unlink(missing_ok=True)
            return struck
        if fault == "two merges":
            for command in [self.merge(), self.merge()]:
                command.finish(0)
            return True
        if fault == "still written":
            return self.write_beside_a_merge(newest)
        command = self.merge()
        if fault == "flipped byte":
            return self.flip_before_clean_up(command, older)
        self.pause_into(command, 1.0)
        struck = command.process.poll() is None
        if fault == "vanishes":
            del self.sources[older]
            older.rename(self.root.with_name(f"gone-{self.step}"))
            shutil.rmtree(self.root.with_name(f"gone-{self.step}"), ignore_errors=True)
        else:
            children = command.processes(CHILDREN) if self.random.random() < 0.5 else []  # As a power cut does.
            command.process.kill()
            for child in children:
                with suppress(psutil.Error):
                    child.kill()
        command.finish(None, linger=30)
        return struck

    def flip_before_clean_up(self, command, folder):
        command.wait_until((folder / "residued/regraft.json").exists, interval=0.002)
        time.sleep(self.random.uniform(0, 0.3))
        command.process.send_signal(signal.SIGSTOP)
        # Once a clean-up has begun its read-back, no program could notice.
        struck = "Task run 'verify " + folder.name + "' - Finished" not in command.output
        if struck:
            path = self.random.choice(sorted((folder / "residued").iterdir()))
            flip_byte(
                path, self.random.randrange(min(path.stat().st_size, 20_000) - 2) if path.name != "regraft.json" else 40
            )
        command.process.send_signal(signal.SIGCONT)
        command.finish(None)
        return struck

    def write_beside_a_merge(self, folder):
        order = [
            "config.json",
            "model.safetensors",
            "optimizer.pt",
            "scheduler.pt",
            "rng_state.pth",
            "trainer_state.json",
        ]
        for name in order:
            (folder / name).unlink()
        command = self.merge()
        self.pause_into(command, 0)
        struck = command.process.poll() is None
        for name in order:
            content = self.sources[folder][name]
            for length in (self.random.randrange(len(content)), len(content)):
                assert not (folder / "residued").exists(), f"{folder} was grafted while it was written"
                (folder / name).write_bytes(content[:length])
                time.sleep(self.random.uniform(0, 0.25) * (length < len(content)))
        command.finish(None)
        return struck

    def is_whole(self, folder):
        return self.sources[folder].items() <= snapshot(folder).items()

    def has_graft(self, folder):
        try:
            verify_output(folder / "residued")
            assert_same(weights(folder / "residued"), self.grafts[folder])
        except (RegraftError, AssertionError):
            return False
        return (folder / "notes.txt").exists()

    def lost(self):
        *older, newest = self.sources
        lost = [folder for folder in older if not (self.is_whole(folder) or self.has_graft(folder))]
        return lost + [newest] * (not self.is_whole(newest))

    def finish(self):
        self.merge().finish(0)
        assert all(map(self.has_graft, self.sources)), self.root
        assert [folder for folder in self.sources if (folder / "optimizer.pt").exists()] == list(self.sources)[-1:]
        assert not list(self.root.glob("*/.*")), f"litter in {self.root}"


def play(folder, family, server, seed, faults, start=Started):
    """The faults that struck, and the checkpoints that were lost."""
    game, struck, lost = Round(folder, family, server, seed, start), Counter(), set()
    for fault in faults:
        struck[fault] += game.suffer(fault)
        lost |= set(game.lost())
    if not lost:
        game.finish()
    return struck, lost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500, help="how many must strike")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    work, port = Path(tempfile.mkdtemp(prefix="regraft-faults-")), free_port()
    os.environ["PREFECT_HOME"] = str(work / "prefect")
    os.environ["PREFECT_API_URL"], os.environ["PREFECT_LOGGING_TO_API_ENABLED"] = api_url(port), "false"
    family, struck, lost = make_family(work), Counter(), set()

    def keep_playing(first_seed):
        seed = first_seed
        while struck.total() < arguments.faults and not lost:
            (folder := work / f"round-{seed}").mkdir()
            more, gone = play(folder, family, api_url(port), seed, random.Random(seed).choices(FAULTS, k=8), Forked)
            struck.update(more)
            lost.update(gone)
            print(f"round {seed}: {struck.total()} faults so far", flush=True)
            seed += 2

    with serving(embedded_command(port), port, work / "prefect"), ThreadPoolExecutor(2) as pool:
        list(pool.map(keep_playing, (arguments.seed, arguments.seed + 1)))
    print(", ".join(f"{fault}: {count}" for fault, count in struck.items()), *lost, sep="\n")
    if not lost:
        shutil.rmtree(work)
    report_targets([(f"0 lost in {struck.total()} faults", len(lost), not lost)])


if __name__ == "__main__":
    main()
