"""A seeded user of one run. In each step the user does something, and then regraft runs with clean-up on.

Each run draws its features at random, since the worst faults lie between two features that are right alone.
"""

import json
import os
import random
import re
import shutil
import subprocess
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import save_file

from regraft import extract_residual
from tests.support.llama_cpp import stand_in
from tests.support.models import MATRIX, edit_json, rewrite, snapshot, weights
from tests.support.oracle import Save, restored
from tests.support.talking import make_talking_family

ACTS = {
    "save": 14,
    "diverge": 2,
    "save_noise": 2,
    "save_one_that_rambles": 2,
    "half_save": 1,
    "restart": 3,
    "empty_root": 1,
    "move": 1,
    "copy": 2,
    "fork": 1,
    "untar": 1,
    "lose_marks": 1,
    "lose_the_machine": 2,
    "restore_one": 2,
    "move_models": 1,
    "change_an_input": 2,
    "remove_the_inputs": 1,
    "link": 2,
    "edit": 2,
    "leave_file": 2,
    "change_settings": 4,
}
CHANCES = {"out": 0.3, "backup": 0.6, "publish": 0.4, "gate": 0.25, "best only": 0.4, "tune": 0.25, "export": 0.15}
LAYOUTS = {"trainer": 4, "lightning": 1, "accelerate": 1}


def make_models(folder):
    """A family that really chats, a newer instruct model, a stored residual, and a stand-in for llama.cpp."""
    family = make_talking_family(folder / "models")
    shutil.rmtree(family.residual)
    extract_residual(family.base, family.instruct, family.residual)
    rewrite(shutil.copytree(family.instruct, folder / "models/newer"), lambda tensors: tensors[MATRIX].mul_(1.01))
    stand_in(folder / "llama.cpp")
    return family


def step_of(save):
    return int(re.findall("[0-9]+", save.name)[-1])


@dataclass
class Backup:
    """A pair of destinations, and what they must give back: all that was on the disk when a merge ran to its end."""

    folder: Path
    published: Path | None
    saves: list = field(default_factory=list)
    good: list = field(default_factory=list)  # One of these must be whole.
    _proved_with: object = None

    def losses(self):
        files = [path for top in (self.folder, self.published) if top for path in sorted(top.rglob("*"))]
        state = [(path, path.stat().st_ctime_ns) for path in files if path.is_file()], [*self.saves], [*self.good]
        if state == self._proved_with or not self.saves:
            return set()
        with restored(self.folder, self.published) as root:
            lost = {f"weights in the backup: {each.name}" for each in self.saves if not each.can_be_had_back(root)}
            homes = [root, *root.glob("set-aside/*")]
            if self.good and not any(each.is_whole(home) for each in self.good for home in homes):
                lost.add("a good checkpoint in the backup: none can be resumed")
        self._proved_with = None if lost else state
        return lost


class User:
    def __init__(self, folder, family, seed, product):
        self.folder, self.family, self.product = folder, family, product
        self.random, self.counts, self.history = random.Random(seed), Counter(), []
        self.features = {name for name, chance in CHANCES.items() if self.random.random() < chance}
        self.features -= set() if "gate" in self.features else {"best only", "tune"}
        self.features -= set() if "publish" in self.features else {"best only"}
        self.layout = self.random.choices(list(LAYOUTS), list(LAYOUTS.values()))[0]
        self.home, self.models = folder / "machine", Path(shutil.copytree(family.base.parent, folder / "models"))
        self.root.mkdir(parents=True)
        self.dtype = self.random.choice([torch.bfloat16, torch.float32])
        self.settings = {"inputs": "instruct", "undo": None, "flags": []}
        self.step, self.backups, self.no_longer_rambling = 0, [], []
        self.forget_the_disk()
        self.name_new_destinations()
        self.history.append(f"{self.layout}, {self.dtype}, {sorted(self.features)}")

    @property
    def root(self):
        return self.home / "run"

    @property
    def out(self):
        return self.home / "grafts" if "out" in self.features else self.root

    def forget_the_disk(self):
        self.saves, self.complete, self.good, self.resume, self.rambling = [], [], [], None, []
        self.copies, self.linked, self.own_files = {}, {}, []

    def name_new_destinations(self):
        self.backups.append(Backup(self.fresh_name(), self.fresh_name() if "publish" in self.features else None))

    def fresh_name(self):
        self.counts["names"] += 1
        return self.folder / f"path-{self.counts['names']}"

    # What the trainer does

    def save(self, *, share=0.5, spoil=None, is_cut_off=False, step=None):
        """`share` is how much of the family's training it has. With all of it, the graft never stops talking."""
        self.step = self.step + 1 if step is None else step
        base, trained = weights(self.family.base), weights(self.family.checkpoint)
        tensors = {name: each.lerp(trained[name], share) for name, each in base.items()}
        values = torch.Generator().manual_seed(self.random.getrandbits(32))
        tensors[MATRIX] += 5e-5 * torch.randn(tensors[MATRIX].shape, generator=values)
        if spoil:
            spoil(tensors, values)
        draft = self.write({name: each.to(self.dtype) for name, each in tensors.items()}, is_cut_off)
        saved = Save.of(draft)
        self.overwritten(saved.name)
        shutil.copytree(draft.parent, self.root, dirs_exist_ok=True, copy_function=shutil.copyfile)
        self.saves.append(saved)
        self.complete += [] if is_cut_off else [saved]
        if not (spoil or is_cut_off or (share == 1 and "gate" in self.features)):
            self.good.append(saved)
            self.resume, self.copies[saved] = saved, self.fresh_name()
            saved.folder_in(self.copies[saved]).mkdir(parents=True)
            for file in saved.files:
                shutil.copy2(saved.folder_in(self.root) / file, saved.folder_in(self.copies[saved]))
        else:
            self.rambling += [saved] if share == 1 else []
            self.forget_times()

    def write(self, tensors, is_cut_off):
        """One save in the run's layout, in a folder of its own."""
        (top := self.fresh_name()).mkdir()
        if self.layout == "lightning":
            state = {f"model.{name}": each for name, each in tensors.items()}
            content = {"state_dict": state, "global_step": self.step, "optimizer_states": [{"step": self.step}]}
            torch.save(content, path := top / f"epoch=0-step={self.step}.ckpt")
            if is_cut_off:
                os.truncate(path, 9)
            return path
        if self.layout == "trainer":
            folder = shutil.copytree(self.family.checkpoint, top / f"checkpoint-{self.step}")
            (folder / "trainer_state.json").write_text(json.dumps({"global_step": self.step, "max_steps": 1000}))
            state = ["optimizer.pt", "training_args.bin", "scheduler.pt", "rng_state.pth"]
        else:
            (folder := top / f"checkpoint_{self.step}").mkdir()
            state = ["optimizer.bin", "random_states_0.pkl"]
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        for name in state:
            torch.save({"step": torch.tensor(self.step)}, folder / name)
        if is_cut_off:
            ends = ["trainer_state.json"] if self.layout == "trainer" else []
            os.truncate(folder / self.random.choice([state[0], *ends]), 9)
        return folder

    def overwritten(self, name):
        """Weights that the user writes over are the user's loss. Those that were cleaned up must still come back."""
        self.saves = [each for each in self.saves if each.name != name or not each.has_weights(self.root)]
        self.complete = [each for each in self.complete if each.name != name]
        self.linked = {link: each for link, each in self.linked.items() if each.name != name}

    def diverge(self):
        is_total = self.random.random() < 0.5

        def spoil(tensors, _):
            for each in tensors.values() if is_total else [tensors[MATRIX][7, 3:4]]:
                each.fill_(torch.nan)

        self.save(spoil=spoil)

    def save_noise(self):
        self.save(spoil=lambda tensors, values: [each.normal_(0, 0.02, generator=values) for each in tensors.values()])

    def save_one_that_rambles(self):
        self.save(share=1)

    def half_save(self):
        self.save(is_cut_off=True)

    def restart(self):
        self.save(step=self.random.randint(1, max(self.step - 1, 1)))

    # What the user does to the run's folder

    def empty_root(self):
        """`rm -r ROOT/*`, and then another run saves there: now, or long ago."""
        for path in [path for top in {self.root, self.out} for path in top.glob("[!.]*")]:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        self.forget_the_disk()
        self.step, is_old = self.random.choice([0, self.step]), self.random.random() < 0.5
        for _ in range(3):
            self.save()
            long_ago = 10**18 + len(self.history) * 10**12 + self.step * 10**9
            for top in (self.root, self.copies[self.resume]) if is_old else ():
                for name in self.resume.files:
                    os.utime(self.resume.folder_in(top) / name, ns=(long_ago, long_ago))

    def move(self):
        self.home = self.home.rename(self.fresh_name())

    def copy(self):
        keeps_times, original = self.random.random() < 0.5, self.home
        subprocess.run(["cp", "-a" if keeps_times else "-r", original, new := self.fresh_name()], check=True)
        self.home = new
        if "out" in self.features or self.random.random() < 0.5:  # The folder of the grafts names its trainer's.
            shutil.rmtree(original)
        if not keeps_times:
            self.forget_times()

    def fork(self):
        """The run goes on here, and then a copy of it from before that goes on, on another machine."""
        subprocess.run(["cp", "-a", self.home, fork := self.fresh_name()], check=True)
        kept = ("step", "resume", "saves", "complete", "good", "copies", "linked", "own_files")
        before = {name: each.copy() if hasattr(each := getattr(self, name), "copy") else each for name in kept}
        self.save()
        self.run_regraft()
        shutil.rmtree(self.home)
        fork.rename(self.home)
        vars(self).update(before)
        self.save()
        self.save()

    def untar(self):
        """tar's default format keeps whole seconds."""
        subprocess.run(["tar", "-cf", archive := self.fresh_name(), "-C", self.home, "."], check=True)
        shutil.rmtree(self.home)
        self.home.mkdir()
        subprocess.run(["tar", "-xf", archive, "-C", self.home], check=True)
        self.forget_times()

    def forget_times(self):
        """The disk no longer says which good checkpoint was written last, so it is the highest step that must stay."""
        whole = [each for each in self.good if each.is_whole(self.root)]
        self.resume = max(whole, key=step_of, default=None)

    def lose_marks(self):
        shutil.rmtree(self.out / ".regraft", ignore_errors=True)

    def lose_the_machine(self):
        """The disk goes, with the local models. The user restores the run, and may be interrupted at that."""
        backup, good = self.backups[-1], self.good
        if "backup" not in self.features or not backup.saves:
            return
        shutil.rmtree(self.home)
        shutil.rmtree(self.models)
        command = ["restore", backup.folder, self.root, *(["--out", self.out] if "out" in self.features else [])]
        if self.product.can_restore:
            self.run("restore", command, may_be_killed=True)
            self.run("restore", command, may_be_killed=False)
        self.root.mkdir(parents=True, exist_ok=True)
        self.forget_the_disk()
        self.saves = list(backup.saves)
        self.complete, self.good = [each for each in self.saves if each.has_weights(self.root)], good
        self.forget_times()
        self.remove_the_inputs()

    def restore_one(self):
        """From the user's own copy, with its times, into a folder that was cleaned up."""
        if gone := [each for each in self.copies if not (each.folder_in(self.root) / each.weights_file).exists()]:
            saved = self.random.choice(gone)
            self.complete = [*(each for each in self.complete if each.name != saved.name), saved]
            shutil.copytree(self.copies[saved], self.root, dirs_exist_ok=True)

    def link(self):
        link = self.root / self.random.choice(["checkpoint-best", "latest"])
        if self.layout == "trainer" and (whole := [each for each in self.saves if each.is_whole(self.root)]):
            link.unlink(missing_ok=True)
            self.linked[link.name] = self.random.choice(whole)
            link.symlink_to(self.linked[link.name].name)

    def grafts(self):
        folders = [self.out / each.name for each in self.saves]
        grafts = folders if "out" in self.features else [each / "residued" for each in folders]
        return sorted({each for each in grafts if (each / "generation_config.json").exists()})

    def edit(self):
        if grafts := self.grafts():
            path = self.random.choice(grafts) / "generation_config.json"
            self.own_files = [each for each in self.own_files if each != path.read_bytes()]
            edit_json(path, max_length=self.random.randrange(100, 10**9))
            self.own_files.append(path.read_bytes())

    def leave_file(self):
        names = ["model-ema-0.999.safetensors", "model.fp16.safetensors", "pytorch_model-v2.bin", "notes.txt"]
        paths = [self.root / each.name / name for each in self.saves if self.layout != "lightning" for name in names]
        paths += [each / "README.md" for each in self.grafts()]
        if free := [path for path in paths if path.parent.exists() and not path.exists()]:
            (path := self.random.choice(free)).write_bytes(self.random.randbytes(16))
            self.own_files.append(path.read_bytes())

    # What the user does to the inputs and the settings

    def move_models(self):
        self.models = self.models.rename(self.fresh_name())

    def change_an_input(self):
        """The instruct model is updated in place, and its residual is extracted again into the same folder."""
        rewrite(self.models / "instruct", lambda tensors: tensors[MATRIX].mul_(1.02))
        extract_residual(self.models / "base", self.models / "instruct", self.models / "residual")

    def remove_the_inputs(self):
        """They are deleted, and what the user downloads in their place is a later version."""
        shutil.rmtree(self.models, ignore_errors=True)
        shutil.copytree(self.family.base.parent, self.models, copy_function=shutil.copyfile)
        factor = self.random.uniform(0.97, 0.99)
        for name in ("instruct", "newer"):
            rewrite(self.models / name, lambda tensors: tensors[MATRIX].mul_(factor))
        extract_residual(self.models / "base", self.models / "instruct", self.models / "residual")

    def change_settings(self):
        flags = [["--scale", 0.5], ["--scale", 80], ["--keep-instruct", "*.mlp.*"], ["--save-dtype", "fp16"], []]
        flags += [["--set", "retention.checkpoints.latest=2"], ["--set", "retention.disk_budget=1"]]
        choices = {"inputs": ["instruct", "newer", "residual"], "undo": [None, None, "rounded"], "flags": flags}
        key = self.random.choice(sorted(choices))
        self.settings[key] = self.random.choice(choices[key])

    # What regraft does, and what the oracle says to that

    def sections(self):
        backup, features = self.backups[-1], self.features
        publish = {"to": backup.published and str(backup.published), "grafts": "all"}
        publish |= {"backup": str(backup.folder) if "backup" in features else None}
        publish |= {"grafts": "best"} if "best only" in features else {}
        sections = {"publish": publish, "merge": {"retries": 0, "out": str(self.out) if "out" in features else None}}
        if "gate" in features:
            domain = str(self.family.base.with_name("domain.txt"))
            texts = {"domain": domain, "general": domain, "max_tokens": 64}
            sections["evaluate"] = {"quick": True, "max_new_tokens": 3, "device": "cpu", **texts}
        if "tune" in features:
            sections["tune"] = {"trials": 2}
        if "export" in features:
            sections["export"] = {"quantize": "Q8_0", "llama_cpp": str(self.family.base.parents[1] / "llama.cpp")}
        if self.settings["undo"]:
            sections["retention"] = {"undo": self.settings["undo"]}
        return [f"--set={name}={json.dumps(each)}" for name, each in sections.items()]

    def inputs(self):
        which, roles = self.settings["inputs"], {"base": "base", "instruct": "instruct"}
        if which == "newer":
            roles["instruct"] = which
        elif which == "residual":
            roles = {"residual": which, **(roles if "--keep-instruct" in self.settings["flags"] else {"base": "base"})}
        return [f"--{role}={self.models / name}" for role, name in roles.items()]

    def run(self, kind, command, *, may_be_killed):
        is_killed = may_be_killed and self.random.random() < 0.25
        fault = {"fault": "kill", "at": self.random.randint(1, self.random.choice([90, 400]))} if is_killed else {}
        status, output = self.product.run(*command, **fault)
        self.history.append(f"{kind} {self.settings} {fault}: {status}\n{output}")
        self.counts.update({kind: 1, "killed": status == -9, "clean-ups": output.count("deleted its own files")})
        return status, output

    def run_regraft(self):
        for each in self.saves:
            each.may_be_rounded |= self.settings["undo"] == "rounded" and each.has_weights(self.root)
        if 80 in self.settings["flags"] and self.rambling:  # With so much of the residual, even these grafts stop.
            self.good.extend(each for each in self.rambling if each not in self.good)
            self.no_longer_rambling += self.rambling
        kind = self.random.choices(["merge", "redo", "clean"], [12, 3, 2])[0]
        merge = ["merge", self.root, "--cleanup", *self.inputs(), *self.sections(), *self.settings["flags"]]
        command = {"merge": merge, "redo": [*merge, "--redo-final"], "clean": ["clean", self.root, *self.sections()]}
        status, output = self.run(kind, command[kind], may_be_killed=True)
        if "name a new" in output.lower():  # The destination is refused, and the user takes the advice.
            self.counts["refused"] += 1
            self.name_new_destinations()
        elif "backup" in self.features and kind != "clean" and status != -9:
            backup = self.backups[-1]
            backup.saves += [each for each in self.complete if each in self.saves and each not in backup.saves]
            if any(each.is_whole(self.root) for each in self.good):
                backup.good = self.good
                self.counts["backups"] += 1

    def losses(self):
        root = self.root
        lost = {f"weights: {each.name}" for each in self.saves if not each.can_be_had_back(root, self.out)}
        lost |= {f"a linked checkpoint: {each.name}" for each in self.linked.values() if not each.is_whole(root)}
        later = [each for each in self.no_longer_rambling if self.resume and step_of(each) > step_of(self.resume)]
        if self.resume and not any(each.is_whole(root) for each in (self.resume, *later)):
            lost.add(f"the good checkpoint: {self.resume.name}")
        if self.own_files and not {*self.own_files} <= {*snapshot(self.home).values()}:
            lost.add("a user's file")
        return lost.union(*(backup.losses() for backup in self.backups))

    def play(self, steps, *, to_the_end=False):
        """What was lost by the first step that lost anything, or with `to_the_end` by all steps."""
        lost = set()
        self.counts.update({f"runs with {each}": 1 for each in (*self.features, self.layout)})
        for act in self.random.choices(list(ACTS), list(ACTS.values()), k=steps):
            self.history.append(f"--- {act}, at step {self.step}")
            getattr(self, act)()
            self.run_regraft()
            self.counts["steps"] += 1
            lost |= self.losses()
            if lost and not to_the_end:
                break
        return lost
