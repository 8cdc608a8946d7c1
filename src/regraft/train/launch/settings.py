"""The `train` section of a config."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from regraft.core.settings import Arguments, LocalPath, Settings, refuse_secrets, words_without_secrets
from regraft.train.builtin.lora import LoraSettings
from regraft.train.launch.megatron.settings import MegatronSettings

_NOT_FOR_ARGS = {
    "output_dir": "set `output_dir` at the top of the config",
    "deepspeed": "set train.deepspeed_config, or train.strategy",
    "resume_from_checkpoint": "regraft picks the newest checkpoint that can be resumed",
    "hub_token": "set the HF_TOKEN variable: a config is stored and shown in clear",
    "fsdp": "the built-in trainer shards with train.strategy: zero3",
    "auto_find_batch_size": "regraft halves the micro-batch when memory runs out, and keeps the global batch",
    "enable_jit_checkpoint": "regraft saves on SIGTERM, at a step boundary",
}

_BUDGETS = {"max_steps", "num_train_epochs"}


class TrainSettings(Settings):
    launcher: str = "auto"
    """python, accelerate, deepspeed or megatron. auto: python for one process, deepspeed for ZeRO on one node, else
    accelerate."""
    strategy: Literal["auto", "single", "ddp", "zero2", "zero3"] = "auto"
    """auto: that of `deepspeed_config` or `accelerate_config`; else single for one process, and ddp for more."""
    processes: Literal["auto"] | int = "auto"
    """The number of processes on each node. auto: one for each GPU, or one on a CPU."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """auto: the GPUs if there are any. gpu: preflight fails without them."""
    gpu_ids: list[int] | None = None
    """The GPUs to use, as nvidia-smi numbers them."""
    exclude_smallest: bool = False
    """Leave out GPUs with much less memory than the median. It is ignored if `gpu_ids` is set."""
    mixed_precision: Literal["auto", "fastest", "bf16", "fp16", "no"] = "auto"
    """auto: bf16 on GPUs, none on a CPU. fastest: also bf16 on a CPU that has instructions for it."""
    weights_dtype: Literal["fp32", "bf16"] = "fp32"
    """Without ZeRO or `lora`, the dtype of weights and optimizer. bf16 halves the memory, and loses small updates."""
    offload: bool = False
    """Under ZeRO, keep the optimizer in host memory; under ZeRO-3 the weights too."""
    auto_tune: bool = False
    """Pick micro-batch, accumulation and checkpointing for the hardware. The global batch stays."""
    args: dict[str, Any] = {}
    """transformers' TrainingArguments, by their own names. With `script`, they only inform the predictions."""
    tokens: int | None = Field(None, gt=0)
    """A budget in tokens, in place of `max_steps` or `num_train_epochs`."""
    from_scratch: bool = False
    """Start from random weights. `model.base` then gives only the config and the tokenizer."""
    start_from: LocalPath | None = None
    """Start from an earlier run of this base: one of its checkpoints, cleaned up or not, or its ROOT for the newest."""
    freeze: list[str] = []
    """Tensors that are not trained: a part of a name, such as `embed_tokens`, or a glob."""
    lora: LoraSettings | None = None
    """If present, train a LoRA adapter, and leave the base's own weights as they are. `{}` turns it on."""
    router_bias_rate: float = Field(1e-3, ge=0)
    """How far a router's bias moves toward idle experts in a step, in a mixture of experts that has one. 0: never."""
    trust_remote_code: bool = False
    """Let the built-in trainer run the model's own code."""
    script: LocalPath | None = None
    """Your own trainer, in place of the built-in one."""
    script_args: Arguments = []
    """The script's arguments. See the placeholders in docs/training.md."""
    script_config: LocalPath | None = None
    """The script's own config file, which is passed as `--config`."""
    working_dir: LocalPath | None = None
    """The folder in which the script runs. Left out: the config's folder."""
    deepspeed_config: LocalPath | None = None
    """Your own DeepSpeed config, in place of a generated one."""
    accelerate_config: LocalPath | None = None
    """Your own accelerate config, in place of a generated one."""
    venv: LocalPath | None = None
    """The virtual environment to train in. Left out: the one that regraft runs in."""
    nodes: int = Field(1, ge=1)
    """How many machines train. All must see `output_dir`."""
    node_rank: int = Field(0, ge=0)
    """This machine's number. Only node 0 grafts and deletes."""
    master_addr: str = "127.0.0.1"
    """Node 0's address."""
    master_port: int | None = Field(None, ge=1, le=65535)
    """Node 0's port. Left out: a free port on one node, and 29500 on several."""
    join_seconds: float = Field(1800, gt=0)
    """How long another node waits to hear from node 0."""
    retries: int = Field(2, ge=0, le=30)
    """How often a failed trainer is resumed. Running out of memory does not count."""
    retry_cooldown_seconds: float = Field(30, ge=0)
    """The wait before each retry."""
    stall_seconds: float = Field(3600, ge=0)
    """A trainer that makes no progress for this long is ended, and retried. 0: never."""
    stop_on_nan: bool = True
    """End the trainer when its log gives NaN or infinity as a step's training loss. The built-in one always stops."""
    stop_grace: float = Field(300, ge=0)
    """The seconds that a stopped trainer has to save. It gets as many again for as long as the save keeps growing."""
    max_hours: float | None = Field(None, gt=0)
    """Save and stop after this long."""
    price_per_hour: float | None = Field(None, ge=0)
    """The hourly price of all nodes together. If it is set, progress shows the cost."""

    megatron: MegatronSettings = MegatronSettings()

    @field_validator("gpu_ids", mode="before")
    @classmethod
    def _comma_separated(cls, given: Any) -> Any:
        return str(given).replace(",", " ").split() if isinstance(given, str | int) else given

    @field_validator("freeze", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given or []

    @field_validator("mixed_precision", mode="before")
    @classmethod
    def _false_is_no(cls, given: Any) -> Any:
        return "no" if given is False else given

    @field_validator("processes", mode="before")
    @classmethod
    def _auto_or_count(cls, given: Any) -> Any:
        if given != "auto" and not (str(given).isdecimal() and int(given) > 0):
            raise ValueError(f"must be auto or a whole number from 1 up, not {given!r}")
        return given

    @field_validator("args", mode="before")
    @classmethod
    def _only_the_trainers(cls, given: Any) -> Any:
        for name, fix in _NOT_FOR_ARGS.items():
            if isinstance(given, dict) and given.get(name):
                raise ValueError(f"`{name}` does not belong here: {fix}")
        return {} if given is None else given

    @field_validator("args")
    @classmethod
    def _null_lifts_a_budget(cls, args: dict[str, Any]) -> dict[str, Any]:
        """Drops a null `max_steps` or `num_train_epochs`, so that `--set` can replace the one by the other."""
        return {name: value for name, value in args.items() if value is not None or name not in _BUDGETS}

    @field_validator("args")
    @classmethod
    def _no_secrets(cls, args: dict[str, Any]) -> dict[str, Any]:
        return refuse_secrets(args, "Remove it, and set the variable that its library reads, such as HF_TOKEN")

    @field_validator("script_args", mode="before")
    @classmethod
    def _text_without_secrets(cls, given: Any) -> Any:
        if not isinstance(given, list):
            raise ValueError('must be a list, such as ["--epochs", "3"]')
        return words_without_secrets(given)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.node_rank >= self.nodes:
            raise ValueError(f"node_rank is {self.node_rank}, but nodes is {self.nodes} and ranks start at 0")
        if self.tokens and _BUDGETS & self.args.keys():
            raise ValueError("set one budget: `tokens`, or `max_steps` or `num_train_epochs` in `args`")
        if self.gpu_ids is not None and (not self.gpu_ids or len(set(self.gpu_ids)) < len(self.gpu_ids)):
            raise ValueError("gpu_ids must name at least one GPU, and none twice")
        if self.start_from and self.from_scratch:
            raise ValueError("set `start_from` or `from_scratch`, not both")
        if self.lora and self.from_scratch:
            raise ValueError("`lora` adapts a trained base, so it cannot go with `from_scratch`")
        if self.lora and self.strategy.startswith("zero"):
            raise ValueError("`lora` trains on one GPU, or on several with DDP. Set `strategy: auto`")
        if not self.script and (self.script_args or self.script_config):
            raise ValueError("script_args and script_config need `script`")
        return self
