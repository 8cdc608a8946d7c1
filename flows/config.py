"""Reads a config, and lays the layers of settings over each other. Each package owns the model of its own section."""

import copy
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, get_args

from pydantic import BaseModel, Field, ValidationError, create_model, model_validator

from regraft.checkpoints.layouts.places import is_apart
from regraft.core.config_files import parse_value, read_document
from regraft.core.errors import InputError, UsageError
from regraft.core.settings import LocalPath, Settings
from regraft.data.settings import DataSettings
from regraft.flows.stages import STAGES
from regraft.graft.settings import GraftSettings, ModelSettings
from regraft.inference.llama_cpp import LlamaCpp
from regraft.run.context import Mode, RunContext
from regraft.run.entering import run_folder
from regraft.run.keeping import Stages
from regraft.run.retention.settings import Keep, RetentionSettings
from regraft.run.run_file import MERGE_FILE, RUN_FILE, read_merge_settings, read_run_settings
from regraft.run.settings import MergeSettings
from regraft.run.stage import Section
from regraft.stages.destinations.settings import PublishSettings
from regraft.stages.evaluate.settings import EvaluateSettings, KnowledgeSettings
from regraft.stages.evaluate.suite import KNOWLEDGE, EvalSuite
from regraft.stages.export.settings import ExportSettings
from regraft.stages.synthesize.plan import Synthesis
from regraft.stages.synthesize.settings import SynthesizeSettings
from regraft.stages.tune.settings import TuneSettings
from regraft.tasks.preflight.request import PreflightRequest
from regraft.train.checks.settings import PreflightSettings
from regraft.train.launch.backends import backend_for, backend_of
from regraft.train.launch.job import Job
from regraft.train.launch.settings import TrainSettings

log = logging.getLogger(__name__)
Layer = dict[str, Any]
Model = TypeVar("Model", bound=BaseModel)


_SECTIONS = [stage.section for stage in STAGES if stage.section]


class _Inputs(Settings):
    model: ModelSettings = ModelSettings()
    graft: GraftSettings = GraftSettings()
    merge: MergeSettings = MergeSettings()


def _field_for(section: Section) -> Any:
    if section.is_always_on:
        return section.settings, Field(section.settings(), description=section.description)
    return section.settings | None, Field(None, description=section.description)


if TYPE_CHECKING:  # The sections that code outside their own stage reads.

    class _StageSections(_Inputs):
        evaluate: EvaluateSettings | None = None
        tune: TuneSettings | None = None
        export: ExportSettings | None = None
        publish: PublishSettings = PublishSettings()
        retention: RetentionSettings | None = None

else:
    _StageSections = create_model(
        "_StageSections", __base__=_Inputs, **{section.key: _field_for(section) for section in _SECTIONS}
    )


class MergeConfig(_StageSections):
    """The sections that `merge`, `tune`, `status` and `clean` read: the inputs, and one section for each stage."""

    notify: list[str] = []
    """Prefect notification blocks to tell when a run ends, such as `slack-webhook/training`."""

    @property
    def scores_grafts(self) -> bool:
        return self.evaluate is not None or self.tune is not None or self.graft.scale == "auto"

    @property
    def llama_cpp(self) -> LlamaCpp:
        return self.export.installation if self.export else LlamaCpp()

    @property
    def clash(self) -> str | None:
        """A message about sections of the config that contradict each other, or None if none do.

        It is not a validator, because this class also holds partial settings, which a later layer may complete.
        """
        is_unranked = self.publish.grafts == "best" and not self.scores_grafts
        return "publish.grafts is best, but nothing ranks the grafts. Add `evaluate: {}`" if is_unranked else None

    def evaluation(self, *, synthesizes: bool = False) -> EvaluateSettings:
        """Returns the `evaluate` section, with `knowledge` switched on if another setting needs it."""
        settings = self.evaluate or EvaluateSettings()
        named = {settings.best_by, self.graft.search.metric, *self.graft.search.keeping}
        named |= set(settings.gate.metrics) if settings.gate else set()
        named |= {self.tune.metric, *self.tune.keeping} if self.tune else set()
        if not settings.knowledge and (
            synthesizes or getattr(self, "synthesize", None) or not named.isdisjoint(KNOWLEDGE)
        ):
            return settings.model_copy(update={"knowledge": KnowledgeSettings()})
        return settings

    def suite(self, root: Path) -> EvalSuite | None:
        return EvalSuite.of(self.evaluation(), getattr(self, "data", None), root) if self.scores_grafts else None

    def stages(self, *derived: object, grafts: bool = True) -> Stages:
        """Returns the stages with their sections, and with the settings that are `derived` from several sections.

        In a run that makes no `grafts`, the stages that work on grafts are switched off.
        """
        sections = [getattr(self, section.key) for section in _SECTIONS if grafts or section.is_always_on]
        return Stages(STAGES, [settings for settings in (*sections, *derived) if settings is not None])

    def merge_context(self, root: Path, mode: Mode) -> RunContext:
        return RunContext(root, mode, self.model, self.graft, self.merge, self.retention, self.stages(self.suite(root)))


class RunConfig(MergeConfig):
    output_dir: LocalPath
    """The run's folder, ROOT. For Megatron, ROOT is `checkpoint/NAME` inside it."""
    data: DataSettings | None = None
    synthesize: SynthesizeSettings | None = None
    """If present, a generator first writes texts about the documents, to train on beside them. `{}` turns it on."""
    train: TrainSettings = TrainSettings()
    preflight: PreflightSettings = PreflightSettings()

    @model_validator(mode="after")
    def _has_what_training_needs(self) -> Self:
        if self.clash:
            raise ValueError(self.clash)
        if self.tune and not self.model.grafts:
            raise ValueError("tune needs a residual to graft. Set model.instruct")
        backend_for(self.train).validate(self.model, self.data, self.train)
        if self.synthesize and not backend_for(self.train).reads_data:
            raise ValueError("synthesize is for the built-in trainer, and train.script would not see it. Remove one")
        if (plan := self.synthesis()) and plan.reads_documents and not plan.generator_name:
            raise ValueError(
                "synthesize needs a generator. Set synthesize.model, synthesize.endpoint or model.instruct"
            )
        return self

    def job(self) -> Job:
        root = backend_for(self.train).root_in(Path(self.output_dir), self.train)
        texts = [*self.evaluate.domain, *self.evaluate.general] if self.evaluate else []
        evaluated = tuple(source for source in texts if source.path.startswith("/"))
        return Job(root, self.model, self.data, self.train, evaluated, self.synthesize)

    def synthesis(self, restart: bool = False) -> Synthesis | None:
        """Returns the plan of what must be generated before training, or None if nothing must.

        That is texts about the documents, questions for `knowledge`, or replay data.
        """
        if self.data is None or not backend_for(self.train).reads_data:
            return None
        job, evaluation, train = self.job(), self.evaluation(), self.train
        knowledge = None if evaluation.questions or not self.scores_grafts else evaluation.knowledge
        settings, questions = self.synthesize or SynthesizeSettings(times=0), knowledge.written if knowledge else 0
        plan = Synthesis(
            job.root,
            self.model,
            self.data,
            job.evaluated,
            settings,
            questions,
            train.start_from,
            train.trust_remote_code,
            self._trained_tokens(job) if self.data.replay else None,
            restart,
        )
        return plan if plan.reads_documents or plan.samples_replay else None

    def _trained_tokens(self, job: Job) -> int | None:
        """Returns the run's budget in tokens, or None if it is given in epochs."""
        assert self.data
        if self.train.tokens or job.number("max_steps") <= 0:
            return self.train.tokens
        with suppress(UsageError):  # Preflight reports it.
            sequences = job.batch.sequences * backend_of(job).place().world_size
            return int(job.number("max_steps")) * sequences * self.data.max_length
        return None

    def retention_in_force(self) -> RetentionSettings | None:
        """Returns the `retention` section, with Trainer's `save_total_limit` as the default for `checkpoints.latest`.

        In a run that grafts nothing, that limit also allows deleting older checkpoints.
        """
        limit = 0 if backend_for(self.train).obeys_save_total_limit else int(self.job().number("save_total_limit"))
        if limit < 1 or (self.retention is None and self.model.grafts):
            return self.retention
        retention = self.retention or RetentionSettings()
        keep = Keep(**{"latest": limit, **retention.checkpoints.model_dump(exclude_unset=True)})
        prunes = retention.prune_ungrafted or not self.model.grafts
        return retention.model_copy(update={"checkpoints": keep, "prune_ungrafted": prunes})

    def preflight_request(
        self, restart: bool = False, *, graft: bool = True, has_synthesized: bool = False
    ) -> PreflightRequest:
        """Returns what preflight needs to know about this run.

        If `graft` is False and the config names a residual, clean-up is off, because a later `regraft merge` will need
        the checkpoints.
        """
        job, retention = self.job(), self.retention_in_force() if graft or not self.model.grafts else None
        converts = graft and (self.model.grafts or backend_for(self.train).needs_export)
        synthesis, suite = None if has_synthesized else self.synthesis(), self.suite(job.root) if converts else None
        if suite and synthesis and synthesis.questions:
            suite = replace(suite, awaits_questions=True)
        return PreflightRequest(
            job,
            self.preflight,
            self.graft if converts else None,
            retention,
            restart,
            self.stages(suite, synthesis, grafts=converts),
            self.merge,
            has_synthesized,
        )

    def context(self, request: PreflightRequest) -> RunContext:
        with suppress(UsageError):  # Preflight reports it.
            request = request.placed(backend_of(request.job).place())
        return replace(request.context, root=request.job.root, graft=self.graft)

    def for_run_file(self) -> Layer:
        """Returns the settings to store in ROOT/regraft-run.json, with implied `retention` and `evaluate` values."""
        evaluate = self.evaluation() if self.scores_grafts and self.evaluation().knowledge else self.evaluate
        in_force = {"retention": self.retention_in_force(), "evaluate": evaluate}
        return self.model_copy(update=in_force).model_dump(mode="json")


def load_run_config(path: Path | None, overrides: Iterable[Layer] = ()) -> RunConfig:
    """Reads a run's config, with `overrides` laid over it in order. Relative paths start from the file's folder."""
    settings = read_document(path) if path else {}
    anchor = path.absolute().parent if path else Path.cwd()
    for layer in overrides:
        settings = overlay(settings, layer)
    if isinstance(train := settings.get("train"), dict) and train.get("script"):
        train.setdefault("working_dir", ".")
    endpoint = synthesize.get("endpoint") if isinstance(synthesize := settings.get("synthesize"), dict) else None
    if isinstance(endpoint, dict) and endpoint.get("start"):
        endpoint.setdefault("start_in", ".")
    return validated(RunConfig, settings, anchor, path or "the command line")


def as_run_config(given: RunConfig | str) -> RunConfig:
    """Returns the config that a flow was given, as settings or as the path of their file."""
    return load_run_config(Path(given)) if isinstance(given, str) else given


def as_layer(given: MergeConfig | str | None) -> Layer:
    return merge_layer(Path(given)) if isinstance(given, str) else given.model_dump(exclude_unset=True) if given else {}


def with_cleanup(config: MergeConfig, cleanup: bool | None) -> MergeConfig:
    """Switches clean-up on or off. With None, it is on only if the config has a `retention` section."""
    if cleanup is None:
        return config
    return config.model_copy(update={"retention": (config.retention or RetentionSettings()) if cleanup else None})


def entered(named: Path, layers: Iterable[Layer]) -> Path:
    """Returns the folder that serves as ROOT: `merge.out` if it is set, and else the folder with the checkpoints."""
    merges = (layer.get("merge") for layer in (read_run_settings(named) if not is_apart(named) else {}, *layers))
    given = [merge["out"] for merge in merges if isinstance(merge, dict) and "out" in merge]
    out = validated(MergeSettings, {"out": given[-1]}, Path.cwd(), "merge").out if given else None
    return run_folder(named, Path(out) if out else None)


def load_merge_config(root: Path | None, layers: Iterable[Layer] = ()) -> MergeConfig:
    """Returns the settings that are stored in ROOT, with `layers` laid over them.

    ROOT stores the training run's settings, and the inputs of the last `regraft merge`. Those inputs count only if no
    layer names a model.
    """
    layers = list(layers)
    settings = (_stored(root / RUN_FILE, read_run_settings(root)) if root else MergeConfig()).model_dump()
    names_inputs = any(isinstance(layer.get("model"), dict) and any(layer["model"].values()) for layer in layers)
    if root and not names_inputs and (remembered := read_merge_settings(root)):
        last = _stored(root / MERGE_FILE, remembered)
        if settings | (theirs := last.model_dump(include={*remembered})) != settings:
            named = last.model.model_dump(exclude_none=True) | last.graft.model_dump(exclude_defaults=True)
            log.info("as in the last merge: %s", ", ".join(f"{key} {value}" for key, value in named.items()))
        settings |= theirs
    if root and is_apart(root):
        settings["merge"]["out"] = str(root)
    settings["publish"]["release"] = None  # That was for the command that trained, and for its machine.
    for layer in layers:
        # Naming one source of the residual sets the other aside.
        model = layer.get("model")
        if isinstance(model, dict) and model.get("residual"):
            layer = overlay({"model": {"instruct": None}}, layer)
        elif isinstance(model, dict) and model.get("base") and model.get("instruct"):
            layer = overlay({"model": {"residual": None}}, layer)
        settings = overlay(settings, layer)
    config = validated(MergeConfig, settings, Path.cwd(), "the settings")
    if config.clash:
        raise UsageError(f"{config.clash}.")
    return config


def _stored(path: Path, settings: Layer) -> MergeConfig:
    try:
        ours = {key: value for key, value in settings.items() if key in MergeConfig.model_fields}
        return validated(MergeConfig, ours, path.parent, path)
    except UsageError as error:
        raise InputError(str(error)) from None


def merge_layer(path: Path) -> Layer:
    """Returns the sections of a config file that `regraft merge` reads. Sections about training are ignored."""
    settings = read_document(path)
    others = RunConfig.model_fields.keys() - MergeConfig.model_fields.keys()
    ours = {key: value for key, value in settings.items() if key not in others}
    return validated(MergeConfig, ours, path.absolute().parent, path).model_dump(exclude_unset=True)


def overlay(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> Layer:
    merged = copy.deepcopy(dict(lower))
    for key, value in upper.items():
        nests = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = overlay(merged[key], value) if nests else value
    return merged


def nested(dotted_key: str, value: Any) -> Layer:
    key, _, rest = dotted_key.partition(".")
    return {key: nested(rest, value) if rest else value}


def section(name: str, **values: Any) -> Layer:
    """Returns settings with the one config section `name`, which holds those of the `values` that are not None."""
    given = {key: value for key, value in values.items() if value is not None}
    return {name: given} if given else {}


def assignment(text: str) -> Layer:
    """Parses one `--set key=value` into nested settings."""
    key, equals, value = text.partition("=")
    if not equals or not all(key.strip().split(".")):
        raise UsageError(f"--set {text}: write key=value, such as graft.scale=0.8")
    return nested(key.strip(), parse_value(value))


def validated(model: type[Model], settings: Layer, anchor: Path, source: object) -> Model:
    try:
        return model.model_validate(settings, context=anchor)
    except ValidationError as error:
        problems = [_explained(model, problem) for problem in error.errors()]
        raise UsageError(f"{source}: " + ("\n  " if len(problems) > 1 else "").join(["", *problems])) from None


def _explained(model: type[BaseModel], problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"{key} is missing."
    if problem["type"] == "extra_forbidden":
        return f"{key}: no such key. {_suggestion(model, problem['loc'])}"
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}.".removeprefix(": ")
    if problem["input"] is None:
        return f"{key}: has no value. Give one, or remove the line."
    wanted = "should be a section of `key: value` lines" if problem["type"] == "model_type" else problem["msg"]
    return f"{key}: {wanted.replace('Input should', 'should')}, not {str(problem['input'])[:60]!r}."


def _suggestion(model: type[BaseModel], location: tuple[Any, ...]) -> str:
    *parents, name = (part for part in location if isinstance(part, str))
    keys = [key for key, _ in all_keys(model)]
    if homes := [key for key in keys if key.rpartition(".")[2] == name]:
        return f"It belongs at {' or '.join(sorted(homes, key=len)[:2])}."
    prefix = "".join(f"{part}." for part in parents)
    siblings = [key.removeprefix(prefix) for key in keys if key.rpartition(".")[0] == prefix.rstrip(".")]
    if nearest := get_close_matches(name.lower().replace("-", "_"), siblings + keys, 1):
        return f"Did you mean {nearest[0]}?"
    if name.lower().split("_")[0] in ("lora", "qlora", "peft", "adapter"):
        return "An adapter's settings go under train.lora, whose keys are rank, alpha, targets and quantize."
    hint = " Trainer's own go under train.args." if parents == ["train"] else ""
    return f"The keys here are {', '.join(siblings)}.{hint}"


def all_keys(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted name of every config key in a settings class, with its pydantic field."""
    for name, field in model.model_fields.items():
        yield prefix + name, field
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from all_keys(kind, f"{prefix}{name}.")
