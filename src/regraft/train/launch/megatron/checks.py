"""What Megatron would refuse minutes after the launch, and what its run amounts to."""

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
    """The total, and those that one token uses."""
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
    recipe, world_size = job.train.megatron, int(job.train.processes) * job.train.nodes

    def named(key: str) -> tuple[str, int]:
        return key.upper(), getattr(recipe, key)

    world, tensor, heads, groups = (
        ("the world size", world_size),
        *map(named, ("mp_size", "num_attention_heads", "num_query_groups")),
    )
    replicas = max(world_size // (recipe.mp_size * recipe.pp_size), 1)
    multiples = [
        (world, ("MP_SIZE × PP_SIZE", recipe.mp_size * recipe.pp_size)),
        (named("num_layers"), named("pp_size")),
        (named("hidden_size"), heads),
        (heads, groups),
        (heads, tensor),
        (named("seq_len"), tensor),
        (groups, tensor) if groups[1] >= tensor[1] else (tensor, groups),
        (named("global_batch_size"), ("BATCH_SIZE × the data-parallel size", recipe.batch_size * replicas)),
    ]
    if recipe.num_experts:
        multiples += [
            (world, ("EP_SIZE × PP_SIZE", recipe.ep_size * recipe.pp_size)),
            (named("num_experts"), named("ep_size")),
        ]
    for (whole, number), (part, divisor) in multiples:
        if number % divisor:
            yield f"{whole} is {number}, which is no multiple of {part}, {divisor}. Change one."
    if recipe.moe_topk > recipe.num_experts > 0:
        yield f"MOE_TOPK is {recipe.moe_topk}, which is more than NUM_EXPERTS, {recipe.num_experts}. Lower it."
    if recipe.warmup_samples >= recipe.decay_samples:
        warm_up, decay = recipe.lr_warmup_tokens, recipe.lr_decay_tokens
        yield f"LR_WARMUP_TOKENS is {warm_up}, which reaches LR_DECAY_TOKENS, {decay}. Lower it."
    is_given = recipe.lr_wsd_decay_tokens or any(
        word.startswith("--lr-wsd-decay-samples") for word in job.train.script_args
    )
    if recipe.lr_decay_style == "WSD" and not is_given:
        yield "LR_DECAY_STYLE WSD needs the length of its decay. Set LR_WSD_DECAY_TOKENS."
    if float(recipe.min_lr) > float(recipe.lr):
        yield f"MIN_LR is {recipe.min_lr}, which is above LR, {recipe.lr}. Lower it."
    if not recipe.steps:
        yield f"TRAIN_TOKENS gives {recipe.train_samples} samples, and a step takes {recipe.global_batch_size}."
    if recipe.num_experts and recipe.load_balancing == "dsv3" and recipe.moe_router_score_function == "softmax":
        yield "LOAD_BALANCING dsv3 uses an expert bias, which the score function softmax does not support. Use sigmoid."
    if recipe.num_experts and recipe.load_balancing not in (
        "dsv3",
        "none",
        "aux_loss",
        "seq_aux_loss",
        "global_aux_loss",
    ):
        yield f"LOAD_BALANCING {recipe.load_balancing} does not go with a capacity factor. Use dsv3."


def check_python(job: Job) -> Iterator[Finding]:
    """The checkout beside the script comes before an installed package."""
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
        yield Finding("error", "data", "no data is named.", "set DATA_PATH, or train.megatron.data_path.")
    for path in (Path(prefix + ending) for prefix in prefixes for ending in (".bin", ".idx")):
        if not path.is_file():
            yield Finding(
                "error", "data", f"{path} does not exist.", "check DATA_PATH; preprocess_data.py writes both files."
            )
    if (pretrained := recipe.pretrained) and not (pretrained / TRACKER).is_file():
        message = f"{pretrained} has no {TRACKER}." if pretrained.is_dir() else f"{pretrained} does not exist."
        yield Finding("error", "pretrained", message, "check PRETRAINED_CKPT_ROOT_PATH and PRETRAINED_CKPT_NAME.")


def check_tokenizer(recipe: MegatronSettings) -> Iterator[Finding]:
    if recipe.tokenizer_type == "gpt2bpe":
        is_there = all(Path(recipe.tokenizer or "/", name).is_file() for name in ("vocab.json", "merges.txt"))
    else:
        is_there = Tokenizer(hub.locate(str(recipe.tokenizer), weights=False)).has_vocabulary
    if not is_there:
        message = f"{recipe.tokenizer or 'the config'} has no {recipe.tokenizer_type} tokenizer."
        yield Finding("error", "tokenizer", message, "name its folder as train.megatron.tokenizer_model.")


def check_resume(job: Job, resume: Checkpoint) -> Iterator[Finding]:
    """The run's name does not cover these, and Megatron refuses to resume if they change."""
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
            fix = (
                "put it back, or start another run with NAME_PREFIX"
                + ", or add --override-opt-param-scheduler" * is_schedule
            )
            yield Finding(
                "error", "resume", f"{resume.name} has {name} {saved}, and the settings give {value}.", f"{fix}."
            )
