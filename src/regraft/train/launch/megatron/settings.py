"""The `train.megatron` section of a config.

Each key is the lower-case name of a variable in the Megatron launch script that regraft replaces.
"""

import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from regraft.core.settings import LocalPath, PathOrHubId, Settings, absolute


def _as_typed(given: Any) -> str:
    """Returns a number as the user spelled it, such as `2e-3`."""
    text = str(getattr(given, "spelling", given)).strip().replace("_", "")
    try:
        if not 0 <= float(text) < math.inf:
            raise ValueError
    except ValueError:
        raise ValueError(f"must be a number from 0 up, not {given!r}") from None
    return text


def _whole(given: Any) -> Any:
    """Turns `1e9` and `1_000` into numbers, so that they count as whole numbers."""
    return float(_as_typed(given)) if isinstance(given, str) else given


def _one_name(given: Any) -> str:
    if any(character in str(given) for character in "/\0\n") or given == "..":
        raise ValueError("goes into a folder's name, so it cannot hold a slash")
    return str(given)


# A number whose spelling is kept, because it is part of the run's name.
Spelled = Annotated[str, BeforeValidator(_as_typed, json_schema_input_type=str | float)]
Count = Annotated[int, BeforeValidator(_whole), Field(ge=0)]
Size = Annotated[int, BeforeValidator(_whole), Field(gt=0)]
NamePart = Annotated[str, BeforeValidator(_one_name)]

# For each type: its usual tokenizer, and the vocabulary size to assume if the tokenizer is not on the disk.
TOKENIZERS = {
    "hf_tokenizer_yulan_mini": ("yulan-team/YuLan-Mini", 99_000),
    "hf_tokenizer_qwen": ("Qwen/Qwen2.5-0.5B", 151_665),
    "gpt2bpe": (None, 50_257),
}


class MegatronSettings(Settings):
    seq_len: Size = 8192
    """Tokens in a sequence."""
    batch_size: Size = 1
    """The micro-batch."""
    global_batch_size: Size = 4096
    """Sequences in a step."""
    mp_size: Size = 1
    """The tensor-parallel size."""
    pp_size: Size = 1
    """The pipeline-parallel size."""
    ep_size: Size = 4
    """The expert-parallel size."""
    lr: Spelled = "2e-3"
    """The peak learning rate."""
    min_lr: Spelled = "3.0e-5"
    """The learning rate after the decay."""
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"] = "linear"
    """The shape of the decay."""
    train_tokens: Size = 1_000_000_000
    """The budget, in tokens."""
    lr_warmup_tokens: Count = 10_000_000
    """The length of the warm-up, in tokens."""
    lr_decay_tokens: Size = 990_000_000
    """The number of tokens after which the decay ends."""
    lr_wsd_decay_tokens: Size | None = None
    """With the style WSD: the length of the decay, in tokens."""
    save_tokens: Size = 1_000_000_000
    """The tokens between checkpoints, which are at least a step apart."""
    num_layers: Size = 12
    """Transformer layers."""
    hidden_size: Size = 1024
    """The model's width."""
    num_attention_heads: Size = 16
    """Query heads."""
    num_query_groups: Size = 2
    """Key and value heads."""
    num_experts: Count = 16
    """Routed experts. 0: a dense model."""
    moe_topk: Size = 2
    """Experts for each token."""
    moe_ffn_hidden_size: Size = 768
    """An expert's width."""
    num_shared_experts: Count = 0
    """Experts that every token uses."""
    load_balancing: str = "dsv3"
    """dsv3: a bias on the router, and no auxiliary loss. Any other value goes to Megatron as it is."""
    moe_router_score_function: Literal["sigmoid", "softmax", "sqrtsoftplus"] = "sigmoid"
    """How the router scores experts."""
    moe_expert_capacity_factor: Spelled = "2"
    """An expert drops the tokens beyond this many times its share."""
    moe_router_bias_update_rate: Spelled = "1e-3"
    """How far the router's bias moves in a step."""
    init_std: Spelled = "0.006"
    """The standard deviation of the initial weights."""
    rotary_base: Size = 100_000
    """RoPE's theta."""
    tie_embedding: bool = True
    """Whether the head shares the embedding."""
    activation_checkpoint: bool = False
    """Recompute attention, to save memory."""
    data_path: list[str] = []
    """A `.bin`/`.idx` prefix, a folder of them, or a list of prefixes, each after its weight or none."""
    data_cache_path: LocalPath | None = None
    """Where Megatron caches its data indices. Left out: `data-cache` in `output_dir`."""
    tokenizer_type: Literal["hf_tokenizer_yulan_mini", "hf_tokenizer_qwen", "gpt2bpe"] = "hf_tokenizer_yulan_mini"
    """The kind of tokenizer. With Qwen's, the data is read from the subfolder `qwen2.5`."""
    tokenizer_model: PathOrHubId | None = None
    """The tokenizer's folder or hub id. Left out: the type's usual one. For gpt2bpe, a folder with its two files."""
    pretrained_ckpt_root_path: LocalPath | None = None
    """The folder that holds the checkpoint to start from."""
    pretrained_ckpt_name: str | None = None
    """The name of that checkpoint's folder. Left out: start from scratch."""
    log_interval: Size = 1
    """Steps between log lines."""
    wandb_project: str = "DSV3"
    """The wandb project, which is used if WANDB_API_KEY is set."""
    name_prefix: NamePart = ""
    """The text that the run's name starts with."""
    model_size: NamePart = "0.5b"
    """A label in the run's name."""
    task_uuid: NamePart | None = None
    """The job's id. Left out: the time at which it starts."""

    @field_validator("data_path", mode="before", json_schema_input_type=str | list[str | float])
    @classmethod
    def _weights_and_paths(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, str):
            is_one_path = any(os.path.exists(Path(info.context or "", given + ending)) for ending in ("", ".idx"))
            given = [given] if is_one_path else given.split()
        if not isinstance(given, list):
            return given
        return [word if is_weight(word) else absolute(word, info) for word in map(str, given)]

    @property
    def train_samples(self) -> int:
        return self.train_tokens // self.seq_len

    @property
    def warmup_samples(self) -> int:
        return self.lr_warmup_tokens // self.seq_len

    @property
    def decay_samples(self) -> int:
        return self.lr_decay_tokens // self.seq_len

    @property
    def steps(self) -> int:
        return self.train_samples // self.global_batch_size

    @property
    def save_interval(self) -> int:
        return max(self.save_tokens // self.seq_len // self.global_batch_size, 1)

    @property
    def saves(self) -> int:
        return math.ceil(self.steps / self.save_interval)

    @property
    def tokenizer(self) -> str | None:
        return self.tokenizer_model or TOKENIZERS[self.tokenizer_type][0]

    @property
    def pretrained(self) -> Path | None:
        name = self.pretrained_ckpt_name
        return Path(self.pretrained_ckpt_root_path or "", name) if name else None

    def run_name(self, world_size: int) -> str:
        return (
            f"{self.name_prefix}dsv3-{self.model_size}-q{self.num_attention_heads}-kv{self.num_query_groups}"
            f"-ep-{self.num_experts}-sep-{self.num_shared_experts}-top{self.moe_topk}"
            f"-cf-{self.moe_expert_capacity_factor}-bias-{self.moe_router_bias_update_rate}-bf16"
            f"-ep{self.ep_size}-mp{self.mp_size}-pp{self.pp_size}-lr-{self.lr}-minlr-{self.min_lr}"
            f"-bs-{self.global_batch_size}-gpus-{world_size}-seqlen-{self.seq_len}"
        )

    def data_arguments(self) -> list[str]:
        """Returns the words for --data-path. A folder is replaced by the `.bin`/`.idx` prefixes in it."""
        if len(self.data_path) != 1:
            return self.data_path
        path = Path(self.data_path[0])
        if self.tokenizer_type == "hf_tokenizer_qwen" and not Path(f"{path}.idx").exists():
            path /= "qwen2.5"
        halves = (file for file in path.rglob("*") if file.suffix in (".bin", ".idx"))
        return sorted({str(file.with_suffix("")) for file in halves}) or [str(path)]


def is_weight(word: str) -> bool:
    """True if a word of `train.megatron.data_path` is a number, a dataset's sampling weight, and not a path."""
    return word.replace(".", "", 1).isdecimal()
