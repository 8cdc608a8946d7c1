"""The back end for the user's own trainer, `train.script`."""

import ast
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.trainer import TrainerCheckpoint
from regraft.core.errors import InputError
from regraft.core.findings import Finding
from regraft.train.launch.attempt import Attempt
from regraft.train.launch.backends.base import BATCH_SETTINGS, Backend
from regraft.train.launch.output import HOW_TO_RESUME, Output, Resuming
from regraft.train.launch.placement import Placement
from regraft.train.launch.plan import LaunchPlan, plan_launch
from regraft.train.launch.settings import TrainSettings

# If a script has any of these words, it may look for a checkpoint, load a training state, or run other code that does.
_MAY_FIND_A_CHECKPOINT = re.compile(
    r"resum|(last|latest|load)_?(checkpoint|ckpt)|load_state|\.train\(\s*[^\s)]|glob\(|listdir|iterdir|scandir|walk\("
    r"|exists\(|is_?(dir|file)\(|torch\.load|subprocess|runpy|importlib|__import__|exec\w*\(|system\(",
    re.I,
)
# A script that imports only these modules cannot resume unless its own code or settings ask for that.
_RESUME_ONLY_IF_ASKED = sys.stdlib_module_names | {
    *("accelerate", "datasets", "deepspeed", "numpy", "safetensors", "tokenizers", "torch", "tqdm"),
    *("transformers", "trl", "wandb", "yaml"),
}


class ScriptBackend(Backend):
    """Runs the user's script, and fills the placeholders in `train.script_args`."""

    _resume: Checkpoint | None = None  # The checkpoint that the latest attempt resumes from.

    @classmethod
    def claims(cls, train: TrainSettings) -> bool:
        return bool(train.script) and super().claims(train)

    def plan(self, attempt: Attempt, inherited: dict[str, str]) -> LaunchPlan:
        plan = plan_launch(attempt, inherited, [str(self.job.train.script), *_script_arguments(attempt)], {}, self._cwd)
        ours = {"REGRAFT_OUTPUT_DIR": str(self.job.root), "REGRAFT_RESUME": attempt.resume or ""}
        return replace(plan, env=plan.env | ours)

    @property
    def why_batch_is_fixed(self) -> str | None:
        is_passed = self._passes("micro_batch") and self._passes("accumulation")
        ours = None if is_passed else "train.script_args passes no {micro_batch} and {accumulation}"
        return super().why_batch_is_fixed or ours

    @property
    def needs_local_base(self) -> bool:
        return self._passes("model")

    def sequences_a_step(self, placement: Placement, resume: Checkpoint | None) -> int | None:
        """Returns how many sequences each process of the user's script trains on in a step, or None if that is unknown.

        It is known if regraft passes the batch to the script, or if the script's own settings give it.
        """
        if self._passes("micro_batch") and self._passes("accumulation"):
            return self.batch.sequences
        micro, accumulation = (self._own_count(name) for name in BATCH_SETTINGS)
        if micro is None and resume:
            micro = resume.trainer_setting(BATCH_SETTINGS[0])
        return micro * accumulation if micro and accumulation else None

    def prepare(self, resume: Checkpoint | None) -> None:
        if resume and self._cannot_resume():  # This is checked again here, because a retry has no preflight.
            raise InputError(f"{self._would_start_again(resume)} To go on, {HOW_TO_RESUME}")
        self._resume = resume

    def parser(self, started: float) -> Output:
        if not (resume := self._resume) or not resume.step:
            return super().parser(started)
        saved = resume.state.get("max_steps") if isinstance(resume, TrainerCheckpoint) else None
        totals = [saved, self._own_count("max_steps"), int(self.job.number("max_steps"))]
        is_trainers = resume.trainer_setting("output_dir") is not None
        resuming = Resuming(resume.name, resume.step, [total for total in totals if total], is_trainers)
        return replace(super().parser(started), resuming=resuming)

    def check_further_training(self, placement: Placement, resume: Checkpoint | None) -> Iterator[Finding]:
        yield from self._check_output_dir()
        if resume and self._cannot_resume():
            yield Finding("error", "resume", self._would_start_again(resume), HOW_TO_RESUME)
        elif resume and not self._passes("resume") and "REGRAFT_RESUME" not in self._source:
            message = f"train.script_args has no {{resume}}, so your script must itself resume from {resume.name}."
            yield Finding("warning", "resume", message, "pass {resume}, or read the variable REGRAFT_RESUME.")
        yield from super().check_further_training(placement, resume)

    def _check_output_dir(self) -> Iterator[Finding]:
        job, theirs = self.job, self._own_setting("output_dir")
        if not isinstance(theirs, str) or self._passes("output_dir") or "REGRAFT_OUTPUT_DIR" in self._source:
            return
        root, named = job.root.resolve(), os.path.expanduser(theirs)
        if (self._cwd / named).resolve() == root:
            return
        # The script may fill in a variable, add a run's name, or resolve the path from its own folder or its config's.
        starts = [self._cwd, *(Path(path).parent for path in (job.train.script, job.train.script_config) if path)]
        may_be_root = re.search(r"[${%]", named) or any(root.is_relative_to((at / named).resolve()) for at in starts)
        message = f"your script has output_dir {theirs}, and regraft watches {job.root}."
        fix = "make the two the same, or pass {output_dir} in train.script_args."
        yield Finding("warning" if may_be_root else "error", "files", message, fix)

    def _cannot_resume(self) -> bool:
        """True if the user's training script certainly cannot resume from a checkpoint.

        That is certain only if the script is one file, and nothing in that file or in its settings could find a
        checkpoint.
        """
        settings = " ".join([*self.job.train.script_args, str(self.job.script_settings)])
        if not self._source or "resum" in settings.lower() or _MAY_FIND_A_CHECKPOINT.search(self._source):
            return False
        try:
            nodes = list(ast.walk(ast.parse(self._source)))
        except (SyntaxError, ValueError):  # The script may be written for a later Python.
            return False
        modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        modules += ["." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)]
        return {name.partition(".")[0] for name in modules} <= _RESUME_ONLY_IF_ASKED

    def _would_start_again(self, resume: Checkpoint) -> str:
        return (
            f"{self.job.train.script} has no way to resume from {resume.name}, so it would start again and write over "
            "its checkpoints."
        )

    def _own_setting(self, name: str) -> Any:
        """Returns a setting from the script's arguments, or from its config's top level or training section.

        `train.args` is not consulted, because the script never sees it.
        """
        settings = self.job.script_settings
        sections = [settings, *(value for key, value in settings.items() if str(key).startswith("train"))]
        found = (section[name] for section in sections if isinstance(section, dict) and name in section)
        return self.job.script_option(name) or next(found, None)

    def _own_count(self, name: str) -> int | None:
        """Returns one of the script's settings as a count, or None if the script lacks that setting.

        A value that is not a whole number, such as a placeholder, gives 0.
        """
        value = self._own_setting(name)
        return None if value is None else int(value) if str(value).isdecimal() else 0

    @cached_property
    def _source(self) -> str:
        """The script's source code. It is empty if the file cannot be read, which another check reports."""
        with suppress(OSError):
            return Path(str(self.job.train.script)).read_text(errors="replace")
        return ""

    @property
    def _cwd(self) -> Path:
        return Path(self.job.train.working_dir or Path(str(self.job.train.script)).parent)

    def _passes(self, placeholder: str) -> bool:
        return any(f"{{{placeholder}}}" in word for word in self.job.train.script_args)


def _script_arguments(attempt: Attempt) -> list[str]:
    """Returns the script's arguments with their placeholders filled. An option whose value is empty is left out."""
    train = attempt.job.train
    values = {
        "resume": attempt.resume,
        "output_dir": str(attempt.job.root),
        "model": attempt.base,
        "config": train.script_config,
        "deepspeed_config": train.deepspeed_config
        or (str(attempt.deepspeed_file) if attempt.placement.zero_stage else None),
        "micro_batch": str(attempt.batch.micro),
        "accumulation": str(attempt.batch.accumulation),
    }
    placeholder = re.compile(rf"\{{({'|'.join(values)})\}}")
    given = list(train.script_args)
    for option, name in (("--config", "config"), ("--deepspeed", "deepspeed_config")):
        if not any(word.split("=")[0] == option or f"{{{name}}}" in word for word in given):
            given = [option, f"{{{name}}}", *given]
    words: list[str] = []
    for word in given:
        if all(values[name] for name in placeholder.findall(word)):
            words.append(placeholder.sub(lambda found: values[found[1]] or "", word))
        elif placeholder.fullmatch(word) and words and words[-1].startswith("-") and "=" not in words[-1]:
            words.pop()  # With nothing to resume from, both words of `--resume {resume}` are dropped.
    return words
