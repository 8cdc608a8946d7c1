"""Finds the mistakes that Megatron would refuse minutes after the launch, and describes the size of its run."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.megatron import TRACKER
from regraft.core import hub
from regraft.core.findings import Finding
from regraft.core.formatting import counted, size_text
from regraft.graft.vocabulary import Tokenizer
from regraft.train.launch.installed import release_of, versions
from regraft.train.launch.job import Job
from regraft.train.launch.megatron.settings import TOKENIZERS, MegatronSettings, is_weight

BYTES_A_PARAMETER = 14  # bf16 weights, with Adam's two moments and the master weights in fp32.
_VOCABULARY_MULTIPLE = 128


def parameters(recipe: MegatronSettings) -> tuple[int, int]:
    """Returns the model's total number of parameters, and the number that one token uses."""
    own = Tokenizer(Path(recipe.tokenizer_model)).tokens if recipe.tokenizer_model else {}
    multiple, hidden = _VOCABULARY_MULTIPLE * recipe.mp_size, recipe.hidden_size
    rows = math.ceil((len(own) or TOKENIZERS[recipe.tokenizer_type][1]) / multiple) * multiple
    attention = 2 * hidden * (hidden + hidden // recipe.num_attention_heads * recipe.num_query_groups)
    layer = attention + 2 * hidden + recipe.num_experts * hidden

    def using(experts: int) -> int:
        count = experts + recipe.num_shared_experts if recipe.num_experts else 1
        layers = recipe.num_layers * (layer + count * 3 * hidden * recipe.moe_ffn_hidden_size)
        return layers + hidden + rows * hidden * (1 if recipe.tie_embedding else 2)

    return using(recipe.num_experts), using(recipe.moe_topk)


def describe(job: Job) -> list[str]:
    recipe = job.train.megatron
    total, active = parameters(recipe)
    one = total * BYTES_A_PARAMETER
    return [
        f"name: {job.root.name}",
        f"parameters: {total:,} in all, {active:,} active",
        f"samples: {recipe.train_samples}, {recipe.warmup_samples} of warm-up, {recipe.decay_samples} of decay",
        f"steps: {recipe.steps}, with a save every {recipe.save_interval}",
        f"disk: {counted(recipe.saves, 'checkpoint')} of {size_text(one)}, {size_text(recipe.saves * one)} in all",
    ]


def clashes(job: Job) -> Iterator[str]:
    """Yields a sentence for each combination of settings that Megatron would refuse."""
    recipe, world_size = job.train.megatron, int(job.train.processes) * job.train.nodes

    def named(key: str) -> tuple[str, int]:
        return f"train.megatron.{key}", getattr(recipe, key)

    world, tensor, heads, groups = (
        ("the world size", world_size),
        *map(named, ("mp_size", "num_attention_heads", "num_query_groups")),
    )
    replicas = max(world_size // (recipe.mp_size * recipe.pp_size), 1)
    multiples = [
        (world, ("mp_size × pp_size", recipe.mp_size * recipe.pp_size)),
        (named("num_layers"), named("pp_size")),
        (named("hidden_size"), heads),
        (heads, groups),
        (heads, tensor),
        (named("seq_len"), tensor),
        (groups, tensor) if groups[1] >= tensor[1] else (tensor, groups),
        (named("global_batch_size"), ("batch_size × the data-parallel size", recipe.batch_size * replicas)),
    ]
    if recipe.num_experts:
        multiples += [
            (world, ("ep_size × pp_size", recipe.ep_size * recipe.pp_size)),
            (named("num_experts"), named("ep_size")),
        ]
    for (whole, number), (part, divisor) in multiples:
        if number % divisor:
            yield f"{whole} is {number}, which is not a multiple of {part}, {divisor}. Change one of them."
    if recipe.moe_topk > recipe.num_experts > 0:
        yield (
            f"train.megatron.moe_topk is {recipe.moe_topk}, which is more than num_experts, {recipe.num_experts}. "
            "Lower moe_topk."
        )
    if recipe.warmup_samples >= recipe.decay_samples:
        warm_up, decay = recipe.lr_warmup_tokens, recipe.lr_decay_tokens
        yield (
            f"train.megatron.lr_warmup_tokens is {warm_up}, which reaches lr_decay_tokens, {decay}. "
            "Shorten the warm-up."
        )
    is_given = recipe.lr_wsd_decay_tokens or any(
        word.startswith("--lr-wsd-decay-samples") for word in job.train.script_args
    )
    if recipe.lr_decay_style == "WSD" and not is_given:
        yield "the lr_decay_style WSD needs the length of its decay. Set train.megatron.lr_wsd_decay_tokens."
    if float(recipe.min_lr) > float(recipe.lr):
        yield f"train.megatron.min_lr is {recipe.min_lr}, which is above lr, {recipe.lr}. Lower min_lr."
    if not recipe.steps:
        yield (
            f"train.megatron.train_tokens gives {recipe.train_samples} samples, and a step takes "
            f"{recipe.global_batch_size}. Raise train_tokens."
        )
    if recipe.num_experts and recipe.load_balancing == "dsv3" and recipe.moe_router_score_function == "softmax":
        yield (
            "the load_balancing dsv3 uses an expert bias, which the score function softmax does not support. "
            "Set train.megatron.moe_router_score_function: sigmoid."
        )
    if recipe.num_experts and recipe.load_balancing not in (
        "dsv3",
        "none",
        "aux_loss",
        "seq_aux_loss",
        "global_aux_loss",
    ):
        yield (
            f"train.megatron.load_balancing is {recipe.load_balancing}, which does not work with a capacity factor. "
            "Set it to dsv3."
        )


def check_python(job: Job) -> Iterator[Finding]:
    """Yields an error if the trainer's Python is too old for its Megatron.

    The version of the checkout beside the script counts before that of an installed package.
    """
    found, about = versions(job.train.venv), Path(str(job.train.script)).parent / "megatron/core/package_info.py"
    numbers = re.findall(r"^(?:MAJOR|MINOR) = ([0-9]+)", about.read_text(), re.MULTILINE) if about.is_file() else []
    version, python = ".".join(numbers) or found.get("megatron-core", ""), found.get("python")
    if python and release_of(version) >= (0, 21) and release_of(python) < (3, 12):
        message = f"Megatron {version} needs Python 3.12, and the trainer's is {python}."
        yield Finding("error", "environment", message, "name a newer environment as train.venv.")


def check_files(job: Job) -> Iterator[Finding]:
    recipe = job.train.megatron
    prefixes = [word for word in recipe.data_arguments() if not is_weight(word)]
    if not prefixes and not any("data-path" in word or word == "--mock-data" for word in job.train.script_args):
        yield Finding("error", "data", "no data is named.", "set train.megatron.data_path.")
    for path in (Path(prefix + ending) for prefix in prefixes for ending in (".bin", ".idx")):
        if not path.is_file():
            yield Finding(
                "error",
                "data",
                f"{path} does not exist.",
                "check train.megatron.data_path; preprocess_data.py writes both files.",
            )
    if (pretrained := recipe.pretrained) and not (pretrained / TRACKER).is_file():
        message = f"{pretrained} has no {TRACKER}." if pretrained.is_dir() else f"{pretrained} does not exist."
        yield Finding(
            "error", "pretrained", message, "check train.megatron.pretrained_ckpt_root_path and pretrained_ckpt_name."
        )


def check_tokenizer(recipe: MegatronSettings) -> Iterator[Finding]:
    if recipe.tokenizer_type == "gpt2bpe":
        is_there = all(Path(recipe.tokenizer or "/", name).is_file() for name in ("vocab.json", "merges.txt"))
    else:
        is_there = Tokenizer(hub.locate(str(recipe.tokenizer), weights=False)).has_vocabulary
    if not is_there:
        message = f"{recipe.tokenizer or 'the config'} has no {recipe.tokenizer_type} tokenizer."
        yield Finding("error", "tokenizer", message, "name its folder as train.megatron.tokenizer_model.")


def check_resume(job: Job, resume: Checkpoint) -> Iterator[Finding]:
    """Yields an error for each setting changed since the checkpoint `resume`, if Megatron cannot resume with it.

    Settings that are part of the run's name are not checked, because changing one starts a run in another folder.
    """
    recipe = job.train.megatron
    now = {
        "num_layers": recipe.num_layers,
        "hidden_size": recipe.hidden_size,
        "ffn_hidden_size": recipe.moe_ffn_hidden_size,
        "untie_embeddings_and_output_weights": not recipe.tie_embedding,
        "moe_router_enable_expert_bias": bool(recipe.num_experts) and recipe.load_balancing == "dsv3",
        "lr_warmup_samples": recipe.warmup_samples,
        "lr_decay_samples": recipe.decay_samples,
        "lr_decay_style": recipe.lr_decay_style,
        "train_samples": recipe.train_samples,
    }
    may_reschedule = any("opt-param-scheduler" in word.replace("_", "-") for word in job.train.script_args)
    for name, value in now.items():
        saved, is_schedule = resume.trainer_setting(name), name.startswith(("lr_", "train_"))
        overridden = f"--{name.replace('_', '-')}" in job.train.script_args
        if saved not in (None, value) and not overridden and not (is_schedule and may_reschedule):
            fix = "put the earlier value back, or start another run with train.megatron.name_prefix"
            if is_schedule:
                fix += ", or add --override-opt-param-scheduler to train.script_args"
            yield Finding(
                "error", "resume", f"{resume.name} has {name} {saved}, and the settings give {value}.", f"{fix}."
            )
