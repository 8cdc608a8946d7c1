"""The back end for Megatron-LM's `pretrain_gpt.py`, which torchrun starts."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.megatron import point_trackers_at
from regraft.core.errors import UsageError
from regraft.core.findings import Finding
from regraft.data.settings import DataSettings
from regraft.graft.settings import ModelSettings
from regraft.train.launch.attempt import Attempt
from regraft.train.launch.backends.base import Backend, Footprint
from regraft.train.launch.installed import tool
from regraft.train.launch.job import Batch
from regraft.train.launch.megatron import checks, plan
from regraft.train.launch.output import Output
from regraft.train.launch.placement import Fixed, Placement
from regraft.train.launch.plan import LaunchPlan, environment
from regraft.train.launch.settings import TrainSettings

_ENV = {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "OMP_NUM_THREADS": "4", "PYTHONUNBUFFERED": "1"}


class MegatronBackend(Backend):
    """Trains the model that `train.megatron` describes, with the user's checkout of Megatron-LM."""

    launchers = ("megatron",)
    fixed = Fixed("megatron", "torchrun", "bf16")
    trains_base = False
    needs_export = True

    @classmethod
    def validate(cls, model: ModelSettings, data: DataSettings | None, train: TrainSettings) -> None:
        cls.refuse_built_in_settings(data, train)
        if not train.script or train.processes == "auto":
            raise ValueError(
                "train: megatron needs `script`, the path of its pretrain_gpt.py, and a number for `processes`, "
                "which is part of the run's name"
            )
        others = (
            train.args,
            train.tokens,
            train.auto_tune,
            train.offload,
            train.deepspeed_config,
            train.accelerate_config,
        )
        if any(others) or train.strategy != "auto" or train.mixed_precision not in ("auto", "fastest", "bf16"):
            raise ValueError(
                "train: megatron takes its budget, batch and strategy from `megatron` and `script_args` alone"
            )

    @classmethod
    def root_in(cls, output_dir: Path, train: TrainSettings) -> Path:
        return output_dir / "checkpoint" / train.megatron.run_name(int(train.processes) * train.nodes)

    def plan(self, attempt: Attempt, inherited: dict[str, str]) -> LaunchPlan:
        train, root, folder = self.job.train, self.job.root, plan.log_folder(attempt)
        env, leads = environment(attempt, inherited, _ENV), train.node_rank == 0
        return LaunchPlan(
            argv=[tool(train.venv, "torchrun"), *plan.torchrun_arguments(attempt), *plan.arguments(attempt, inherited)],
            env=env,
            files=plan.records(attempt, inherited | env),
            cwd=Path(train.working_dir or Path(str(train.script)).parent),
            log=folder / f"LOG_NODE_RANK_{train.node_rank}.log",
            links={folder / "checkpoint": root} if leads else {},
            lines={root / "linked_runs.txt": attempt.job_id} if leads else {},
        )

    @property
    def batch(self) -> Batch:
        """Megatron's batch settings. `accumulation` is the sum over all processes, which Megatron divides itself."""
        recipe = self.job.train.megatron
        return Batch(recipe.batch_size, recipe.global_batch_size // recipe.batch_size, recipe.activation_checkpoint)

    def prepare(self, resume: Checkpoint | None) -> None:
        point_trackers_at(self.job.root, resume)

    def describe(self, batch: str, resume: str | None) -> list[str]:
        if clashes := list(checks.clashes(self.job)):
            raise UsageError("\n  ".join(["Megatron would refuse these settings:", *clashes]))
        return [*checks.describe(self.job), f"start: {resume or self.job.train.megatron.pretrained or 'from scratch'}"]

    def modules(self, placement: Placement) -> set[str]:
        is_local = "--transformer-impl local" in " ".join(self.job.train.script_args).replace("=", " ")
        return {"torch"} | ({"transformer_engine"} if placement.on_gpu and not is_local else set())

    @property
    def learning_rate(self) -> float:
        return float(self.job.train.megatron.lr)

    def check_model(self) -> Iterator[Finding]:
        yield Finding("ok", "model", "; ".join(checks.describe(self.job)) + ".")

    def check_inputs(self, restart: bool) -> Iterator[tuple[str, Iterable[Finding]]]:
        yield "config", (Finding("error", "config", clash) for clash in checks.clashes(self.job))
        yield "environment", checks.check_python(self.job)
        yield "data", checks.check_files(self.job)
        yield "tokenizer", checks.check_tokenizer(self.job.train.megatron)

    def check_resume(self, placement: Placement, resume: Checkpoint) -> Iterator[Finding]:
        return checks.check_resume(self.job, resume)

    def footprint(self) -> Footprint:
        total, _ = checks.parameters(self.job.train.megatron)
        return Footprint(total, total * checks.BYTES_A_PARAMETER, self.job.train.megatron.saves)

    def parser(self, started: float) -> Output:
        return replace(super().parser(started), tokens_a_unit=self.job.train.megatron.seq_len)

    @property
    def printing_node(self) -> int:
        return self.job.train.nodes - 1

    @property
    def budget(self) -> int:
        return self.job.train.megatron.steps

    def ends_at(self, checkpoint: Checkpoint) -> bool | None:
        options = ("--train-samples", "--train-iters", "--global-batch-size", "--rampup-batch-size")
        is_overridden = any(word.startswith(options) for word in self.job.train.script_args)
        saved = checkpoint.trainer_setting
        last, samples, batch = (
            saved("train_iters") if is_overridden else self.budget,
            saved("train_samples"),
            saved("global_batch_size"),
        )
        if last is None and samples and batch:  # A checkpoint may be saved before Megatron has computed `train_iters`.
            consumed = saved("consumed_train_samples") or (checkpoint.step or 0) * batch
            return bool(consumed + batch > samples)
        return (checkpoint.step or 0) >= last if isinstance(last, int) else None
