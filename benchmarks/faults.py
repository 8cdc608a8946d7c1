"""The fault campaign: regraft meets faults at random points, with clean-up on. Nothing may be lost.

Each round puts several faults in a row on one run's folder, asks the oracle after each, and then lets one run finish.
Some rounds run the whole flow, with Prefect and child processes. The others run the same code in one process, which
is many times quicker, and so reaches many more of its changes to the disk.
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
import torch

from benchmarks.forked import Forked
from benchmarks.timing import report_targets
from regraft import RegraftError, verify_output
from regraft.core.process.ports import free_port
from regraft.tasks.servers import api_url, embedded_command, serving
from tests.support.commands import Started
from tests.support.direct import Direct
from tests.support.models import add_checkpoint, assert_same, expected_graft, flip_byte, make_family, rewrite, weights
from tests.support.oracle import Save, restored

FAULTS = (
    "kill child",
    "kill flow",
    "kill redo",
    "disk full",
    "flipped byte",
    "two merges",
    "vanishes",
    "still written",
)
DIRECT_FAULTS = [
    f"{fault} in {command}" for fault in ("kill", "ENOSPC", "EIO") for command in ("merge", "clean", "redo")
]
CHILDREN = "regraft.core.process.pool"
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
    sys.argv = sys.argv[3:]
    runpy.run_module(sys.argv[0], run_name="__main__")
"""


class Round:
    def __init__(self, folder, family, server, seed, start=Started):
        self.root, self.armed, self.family = folder / "run", folder / "armed", family
        self.random, self.step = random.Random(seed), 0
        self.sources, self.grafts, self.start = {}, {}, start
        self.dtype = self.random.choice([torch.bfloat16, torch.float32])
        self.backup = self.random.choice([None, folder / "backup"])
        self.backed_up = []  # The saves that a merge has seen to its end.
        self.inputs = ["--base", family.base, "--instruct", family.instruct]
        python = folder / "python"
        faults = str(Path(__file__).parents[1] / "tests/support/faults.py")
        python.write_text(INTERPRETER.format(python=sys.executable, faults=faults, armed=str(self.armed)))
        python.chmod(0o755)
        self.env = {"PREFECT_API_URL": server, "PYTHON_BIN": python, "RETRY_COOLDOWN_SECONDS": 0}

    def save(self):
        self.step += 1
        folder = add_checkpoint(self.root, self.family, self.step)
        rewrite(folder, lambda tensors: {name: each.to(self.dtype) for name, each in tensors.items()})
        (folder / "notes.txt").write_text("the user's own")
        self.sources[folder] = Save.of(folder)
        self.grafts[folder] = expected_graft(folder, **self.family.pair)
        return folder

    def merge(self, *flags):
        retries = f"--set=merge.retries={self.random.randrange(2)}"
        return self.start("regraft", *self.merging(), retries, *flags, env=self.env)

    def merging(self):
        return [
            "merge",
            self.root,
            *self.inputs,
            "--cleanup",
            *([f"--set=publish.backup={self.backup}"] if self.backup else []),
        ]

    def redoing(self):
        return ["--redo-final", "--scale", round(self.random.uniform(0.5, 0.9), 3)]

    def pause_into(self, command, longest):
        """Waits until the flow is at work, and then a random while."""
        command.wait_until(lambda: "clean-up is on" in command.output or command.process.poll() is not None)
        time.sleep(self.random.uniform(0, longest))

    def suffer(self, fault):
        """Whether the fault struck while the merge was at work."""
        older = self.save() if fault in ("flipped byte", "vanishes") else None
        newest = self.save()
        if fault in ("kill child", "kill redo", "disk full"):
            kind = self.random.choice(["ENOSPC", "EDQUOT"]) if fault == "disk full" else "kill"
            self.armed.write_text(f"{kind} {self.random.randint(1, 80 if kind == 'kill' else 35)}")
            self.merge(*self.redoing() if fault == "kill redo" else ()).finish(None)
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
        struck = f"{folder.name} is verified" not in command.output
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
            content = self.sources[folder].files[name]
            for length in (self.random.randrange(len(content)), len(content)):
                assert not (folder / "residued").exists(), f"{folder} was grafted while it was written"
                (folder / name).write_bytes(content[:length])
                time.sleep(self.random.uniform(0, 0.25) * (length < len(content)))
        command.finish(None)
        return struck

    def has_graft(self, folder):
        try:
            verify_output(folder / "residued")
            assert_same(weights(folder / "residued"), self.grafts[folder])
        except (RegraftError, AssertionError):
            return False
        return (folder / "notes.txt").exists()

    def lost(self):
        newest = list(self.sources)[-1]
        lost = [folder for folder, saved in self.sources.items() if not saved.can_be_had_back(self.root)]
        lost += [] if self.sources[newest].is_whole(self.root) else [newest]
        return lost + (self.lost_from_the_backup() if self.backup else [])

    def lost_from_the_backup(self, is_finished=False):
        """What the backup once gave back, it must always give back. After a whole merge, that is everything."""
        with restored(self.backup) as root:
            there = [saved for saved in self.sources.values() if saved.can_be_had_back(root)]
            can_resume = any(saved.is_whole(root) for saved in self.sources.values())
        expected = self.sources.values() if is_finished else self.backed_up
        lost = [self.backup / saved.name for saved in self.sources.values() if saved in expected and saved not in there]
        self.backed_up = there
        return lost + ([self.backup] if is_finished and not can_resume else [])

    def run_to_the_end(self):
        self.merge("--redo-final").finish(0)

    def finish(self):
        self.run_to_the_end()
        assert all(map(self.has_graft, self.sources)), self.root
        assert not self.lost(), self.root
        assert not (self.backup and self.lost_from_the_backup(is_finished=True)), self.backup
        assert all(len(list(folder.glob("residued.undo-*"))) == 1 for folder in list(self.sources)[:-1]), self.root
        assert [folder for folder in self.sources if (folder / "optimizer.pt").exists()] == list(self.sources)[-1:]
        assert not list(self.root.glob("*/.*")), f"staging files in {self.root}"


class DirectRound(Round):
    def __init__(self, folder, family, seed, product):
        super().__init__(folder, family, None, seed, None)
        self.product = product

    def suffer(self, fault):
        fault, _, command = fault.split()
        self.save()
        if command != "merge":  # So that there is something to clean up, or to redo.
            self.product.run(*self.merging(), *["--no-cleanup"] * (command == "clean"))
        arguments = {"merge": self.merging(), "redo": [*self.merging(), *self.redoing()]}
        at = self.random.randint(1, (300 if self.backup else 150) if fault == "kill" else 100 if self.backup else 60)
        status, _ = self.product.run(*arguments.get(command, ["clean", self.root]), fault=fault, at=at)
        return status is not None

    def run_to_the_end(self):
        status, output = self.product.run(*self.merging(), "--redo-final")
        assert status == 0, output


def play(game, faults):
    """The faults that struck, and the checkpoints that were lost."""
    struck, lost = Counter(), set()
    for fault in faults:
        struck[fault] += game.suffer(fault)
        lost |= set(game.lost())
    if not lost:
        game.finish()
    return struck, lost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=2000, help="how many must strike")
    parser.add_argument("--in-flows", type=int, default=200, help="how many of them must strike the whole flow")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    work, port = Path(tempfile.mkdtemp(prefix="regraft-faults-")), free_port()
    os.environ["PREFECT_HOME"] = str(work / "prefect")
    os.environ["PREFECT_API_URL"], os.environ["PREFECT_LOGGING_TO_API_ENABLED"] = api_url(port), "false"
    family, struck, lost = make_family(work), Counter(), set()

    def keep_playing(first_seed):
        seed = first_seed
        with Direct() as product:
            while struck.total() < arguments.faults and not lost:
                (folder := work / f"round-{seed}").mkdir()
                if sum(struck[fault] for fault in FAULTS) < arguments.in_flows:
                    game, faults = Round(folder, family, api_url(port), seed, Forked), FAULTS
                else:
                    game, faults = DirectRound(folder, family, seed, product), DIRECT_FAULTS
                more, gone = play(game, random.Random(seed).choices(faults, k=6))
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
