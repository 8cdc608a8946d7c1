"""The user's own trainer, `train.script`."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from regraft.findings import Finding
from regraft.launch.attempt import Attempt
from regraft.launch.backends.base import Backend
from regraft.launch.placement import Placement
from regraft.launch.plan import LaunchPlan, plan_launch
from regraft.launch.settings import TrainSettings
from regraft.layouts.checkpoint import Checkpoint


class ScriptBackend(Backend):
    @classmethod
    def claims(cls, train: TrainSettings) -> bool:
        return bool(train.script) and super().claims(train)

    def plan(self, attempt: Attempt, inherited: dict[str, str]) -> LaunchPlan:
        script = Path(str(self.job.train.script))
        cwd = Path(self.job.train.working_dir or script.parent)
        plan = plan_launch(attempt, inherited, [str(script), *_script_arguments(attempt)], {}, cwd)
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

    def check_settings(self, placement: Placement, grafts: bool, has_retention: bool) -> Iterator[Finding]:
        job, limit, theirs = self.job, self.job.argument("save_total_limit"), self.job.argument("output_dir")
        if limit and grafts:
            message = f"your script has save_total_limit: {limit}, so it deletes whole checkpoints, grafts and all."
            yield Finding("warning", "rotation", message, "unset it, and add a `retention` section.")
        if isinstance(theirs, str) and Path(job.train.working_dir or "", theirs).resolve() != job.root.resolve():
            message = f"{job.train.script_config} has output_dir {theirs}, and regraft watches {job.root}."
            yield Finding("warning", "files", message, "make the two the same.")

    def check_resume(self, placement: Placement, resume: Checkpoint) -> Iterator[Finding]:
        if not self._passes("resume"):
            message = f"train.script_args has no {{resume}}, so your script must itself resume from {resume.name}."
            yield Finding("warning", "resume", message, "pass {resume}, or read the variable REGRAFT_RESUME.")
        yield from super().check_resume(placement, resume)

    def _passes(self, placeholder: str) -> bool:
        return any(f"{{{placeholder}}}" in word for word in self.job.train.script_args)


def _script_arguments(attempt: Attempt) -> list[str]:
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
            words.pop()  # With nothing to resume, `--resume {resume}` goes as a whole.
    return words
