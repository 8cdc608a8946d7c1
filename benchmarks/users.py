"""A seeded, stateful property test. In each step a user does something to a run, then regraft runs with clean-up on,
and is sometimes killed. After each, the oracle must find every checkpoint's weights and a good resume point."""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import torch

from benchmarks.timing import report_targets
from regraft import extract_residual
from tests.support.direct import REPOSITORY, Direct
from tests.support.models import MATRIX, add_checkpoint, edit_json, make_family, rewrite, snapshot
from tests.support.oracle import Save

RELEASED = "60bec952324dc8711f6d608324f69d83026f8d8d"
STEPS_A_RUN = 16
ACTS = {
    "save": 12,
    "diverge": 2,
    "half_save": 1,
    "restart": 3,
    "replace_run": 1,
    "move": 1,
    "copy": 2,
    "untar": 1,
    "lose_marks": 1,
    "restore_one": 2,
    "move_models": 1,
    "link": 2,
    "edit": 2,
    "leave_file": 2,
    "change_settings": 4,
}


def make_models(folder):
    """A family, a newer instruct model, and a stored residual."""
    family = make_family(folder)
    shutil.rmtree(family.residual)
    extract_residual(family.base, family.instruct, family.residual)
    rewrite(shutil.copytree(family.instruct, folder / "newer"), lambda tensors: tensors[MATRIX].mul_(1.01))
    return family


class User:
    def __init__(self, folder, family, seed, product, is_released=False):
        self.folder, self.family, self.product, self.is_released = folder, family, product, is_released
        self.random, self.counts, self.history = random.Random(seed), Counter(), []
        self.root, self.models = folder / "run", Path(shutil.copytree(family.base.parent, folder / "models"))
        self.root.mkdir()
        self.dtype = self.random.choice([torch.bfloat16, torch.float32])
        self.settings = {"inputs": "instruct", "undo": self.random.choice(["rounded", "exact"]), "flags": []}
        self.step, self.saves, self.copies = 0, [], {}
        self.resume, self.good, self.linked, self.own_files = None, [], {}, []

    def save(self, change=None, steps=None):
        self.step = self.step + 1 if steps is None else steps
        name, values = f"checkpoint-{self.step}", torch.Generator().manual_seed(self.random.getrandbits(32))
        draft = add_checkpoint(self.fresh_name(), self.family, self.step)

        def train(tensors):
            tensors[MATRIX] += 1e-3 * torch.randn(tensors[MATRIX].shape, generator=values)
            return {key: each.to(self.dtype) for key, each in tensors.items()}

        rewrite(draft, train)
        if change:
            change(draft)
        self.overwritten(name)
        shutil.copytree(draft, self.root / name, dirs_exist_ok=True, copy_function=shutil.copyfile)
        self.saves.append(saved := Save.of(draft, may_be_rounded=False))
        if not change:
            self.good.append(saved)
            self.resume, self.copies[saved] = saved, self.fresh_name()
            self.copies[saved].mkdir()
            for file in saved.files:
                shutil.copy2(self.root / name / file, self.copies[saved])
        elif self.resume and not self.resume.is_whole(self.root):
            self.forget_times()

    def overwritten(self, name):
        """Weights that the user writes over are the user's loss. Those that were cleaned up must still come back."""
        self.saves = [each for each in self.saves if each.name != name or not each.has_weights(self.root)]
        self.linked = {link: each for link, each in self.linked.items() if each.name != name}

    def diverge(self):
        is_total = self.random.random() < 0.5

        def spoil(tensors):
            for each in tensors.values() if is_total else [tensors[MATRIX][7, 3:4]]:
                each.fill_(torch.nan)

        self.save(lambda draft: rewrite(draft, spoil))

    def half_save(self):
        self.save(lambda draft: os.truncate(draft / self.random.choice(["optimizer.pt", "trainer_state.json"]), 9))

    def restart(self):
        self.save(steps=self.random.randint(1, max(self.step - 1, 1)))

    def replace_run(self):
        """`rm -r ROOT/*`, and another run's checkpoints, from long ago."""
        for path in self.root.glob("[!.]*"):
            path.unlink() if path.is_symlink() else shutil.rmtree(path)
        self.step, self.saves, self.good, self.copies, self.linked, self.own_files = 0, [], [], {}, {}, []
        for _ in range(3):
            self.save()
            for path in (*self.root.glob(f"checkpoint-{self.step}/*"), *self.copies[self.resume].iterdir()):
                os.utime(path, ns=(long_ago := 10**18 + len(self.history) * 10**12 + self.step * 10**9, long_ago))

    def move(self):
        self.root = self.root.rename(self.fresh_name())

    def copy(self):
        keeps_times = self.random.random() < 0.5
        subprocess.run(["cp", "-a" if keeps_times else "-r", self.root, new := self.fresh_name()], check=True)
        self.root = new
        if not keeps_times:
            self.forget_times()

    def untar(self):
        """tar's default format keeps whole seconds."""
        subprocess.run(["tar", "-cf", archive := self.fresh_name(), "-C", self.root, "."], check=True)
        shutil.rmtree(self.root)
        self.root.mkdir()
        subprocess.run(["tar", "-xf", archive, "-C", self.root], check=True)
        self.forget_times()

    def forget_times(self):
        """Nothing on the disk says any more which was written last, so it is the highest step that must stay."""
        whole = [each for each in self.good if each.is_whole(self.root)]
        self.resume = max(whole, key=lambda each: int(each.name.partition("-")[2]), default=None)

    def lose_marks(self):
        shutil.rmtree(self.root / ".regraft", ignore_errors=True)

    def restore_one(self):
        """From the user's own copy, with its times, into a folder that was cleaned up."""
        if gone := [each for each in self.copies if not (self.root / each.name / "model.safetensors").exists()]:
            saved = self.random.choice(gone)
            shutil.copytree(self.copies[saved], self.root / saved.name, dirs_exist_ok=True)

    def move_models(self):
        self.models = self.models.rename(self.fresh_name())

    def link(self):
        link = self.root / self.random.choice(["checkpoint-best", "latest"])
        if whole := [each for each in self.saves if each.is_whole(self.root)]:
            link.unlink(missing_ok=True)
            self.linked[link.name] = self.random.choice(whole)
            link.symlink_to(self.linked[link.name].name)

    def edit(self):
        if paths := sorted(self.root.glob("checkpoint-[0-9]*/residued/generation_config.json")):
            path = self.random.choice(paths)
            self.own_files = [each for each in self.own_files if each != path.read_bytes()]
            edit_json(path, temperature=self.random.random())
            self.own_files.append(path.read_bytes())

    def leave_file(self):
        names = ["model-ema-0.999.safetensors", "model.fp16.safetensors", "pytorch_model-v2.bin", "notes.txt"]
        if folders := sorted(self.root.glob("checkpoint-[0-9]*")):
            path = self.random.choice(folders) / self.random.choice([*names, "residued/README.md"])
            if path.parent.exists() and not path.exists():
                path.write_bytes(self.random.randbytes(16))
                self.own_files.append(path.read_bytes())

    def change_settings(self):
        flags = [["--scale", 0.5], ["--scale", 80], ["--keep-instruct", "*.mlp.*"], ["--save-dtype", "fp16"], []]
        flags += [["--set", "retention.checkpoints.latest=2"], ["--set", "retention.disk_budget=1"]]
        choices = {"inputs": ["instruct", "newer", "residual"], "undo": ["rounded", "exact"], "flags": flags}
        key = self.random.choice(sorted(choices))
        self.settings[key] = self.random.choice(choices[key])

    def fresh_name(self):
        self.counts["names"] += 1
        return self.folder / f"path-{self.counts['names']}"

    def inputs(self, which):
        pair = {"base": str(self.models / "base"), "instruct": str(self.models / which)}
        return {"residual": str(self.models / which)} if which == "residual" else pair

    def run_regraft(self):
        given, flags = self.inputs(self.settings["inputs"]), self.settings["flags"]
        options = [] if self.is_released else ["--set", f"retention.undo={self.settings['undo']}"]
        for each in self.saves:
            each.may_be_rounded |= self.settings["undo"] == "rounded" and each.has_weights(self.root)
        kind = self.random.choices(["merge", "redo", "clean"], [12, 0 if self.is_released else 3, 2])[0]
        if "--keep-instruct" in flags:
            given = {"instruct": str(self.models / "instruct"), **given}
        command = ["merge", self.root, "--cleanup", *(f"--{role}={name}" for role, name in given.items()), *flags]
        command = {"merge": command, "redo": [*command, "--redo-final"], "clean": ["clean", self.root]}[kind]
        fault = {"fault": "kill", "at": self.random.randint(1, 90)} if self.random.random() < 0.25 else {}
        status, output = self.product.run(*command, *options, **fault)
        self.history.append(f"{kind} {self.settings} {fault}: {status}\n{output}")
        self.counts.update({kind: 1, "killed": status == -9, "clean-ups": output.count("deleted its own files")})

    def losses(self):
        root, inputs = self.root, [self.inputs(each) for each in ("instruct", "newer")]
        lost = {f"weights: {each.name}" for each in self.saves if not each.can_be_had_back(root, inputs)}
        lost |= {f"a linked checkpoint: {each.name}" for each in self.linked.values() if not each.is_whole(root)}
        if self.resume and not self.resume.is_whole(root):
            lost.add(f"the resume point: {self.resume.name}")
        if self.own_files and not {*self.own_files} <= {*snapshot(root).values()}:
            lost.add("a user's file")
        return lost

    def play(self, steps):
        """What was lost, by the first step that lost anything, or for the first release by all steps."""
        lost = set()
        for act in self.random.choices(list(ACTS), list(ACTS.values()), k=steps):
            getattr(self, act)()
            self.history.append(f"--- {act}, at step {self.step}")
            self.run_regraft()
            self.counts["steps"] += 1
            lost |= self.losses()
            if lost and not self.is_released:
                break
        return lost


def play(seeds, family, source=None):
    """The counts of what happened, and each run's losses with its history."""
    torch.set_num_threads(1)
    counts, losses = Counter(), {}
    with Direct(source) as product:
        for seed in seeds:
            with tempfile.TemporaryDirectory() as folder:
                user = User(Path(folder), family, seed, product, is_released=source is not None)
                if lost := user.play(STEPS_A_RUN):
                    losses[seed] = lost, "\n".join(user.history)
                counts += user.counts
    del counts["names"]
    return counts, losses


def released_source(folder):
    archive = subprocess.check_output(["git", "archive", RELEASED, "src", "flows", "tasks"], cwd=REPOSITORY)
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    return folder / "src"


def kinds_of(losses):
    return Counter(kind for lost, _ in losses.values() for kind in {each.partition(":")[0] for each in lost})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed - arguments.steps // -STEPS_A_RUN)
    with tempfile.TemporaryDirectory() as work, multiprocessing.get_context("spawn").Pool(arguments.processes) as pool:
        family = make_models(Path(work, "family"))
        shares = [(seeds[first :: arguments.processes], family) for first in range(arguments.processes)]
        results = pool.starmap(play, shares)
        _, by_released = play(seeds[:20], family, released_source(Path(work)))
    counts = sum((each for each, _ in results), Counter())
    losses = {seed: each for _, found in results for seed, each in found.items()}
    for seed, (lost, history) in losses.items():
        print(f"seed {seed} lost {lost}:\n{history}")
    print(json.dumps(counts))
    report_targets(
        [
            (f"0 runs lost anything in {counts['steps']} steps", len(losses), not losses),
            ("the oracle catches the first release; of 20 runs", dict(kinds_of(by_released)), bool(by_released)),
        ]
    )


if __name__ == "__main__":
    main()
