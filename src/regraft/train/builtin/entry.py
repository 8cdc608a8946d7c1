"""Runs one process of the built-in trainer: `python -m regraft.train.builtin.entry SPEC`, where SPEC is a JSON file."""

import gc
import math
import os
import sys
from functools import partial
from pathlib import Path

from regraft.core.errors import InputError, UsageError
from regraft.core.hardware.cpu import keep_freed_memory
from regraft.train.builtin.spec import PERMANENT_ERROR, TrainerSpec


def train(spec: TrainerSpec) -> None:
    """Prepares the data, loads the model and trains it, as `spec` says."""
    gc.disable()  # Garbage collection takes a third of these imports' time, and finds little to free.
    import transformers

    from regraft.data.prepared import Prepared
    from regraft.data.rows import collate
    from regraft.data.tokenizer import load_tokenizer
    from regraft.train.builtin.arguments import checked_arguments
    from regraft.train.builtin.balancing import RouterBalancer
    from regraft.train.builtin.model import model_to_train
    from regraft.train.builtin.steps import SupervisedTrainer

    gc.freeze()
    gc.enable()
    transformers.logging.disable_progress_bar()
    # The data is prepared before the ranks connect. Otherwise a rank could time out in a collective while another
    # tokenises.
    tokenizer = load_tokenizer(Path(spec.base), Path(spec.template_from) if spec.template_from else None)
    data = Prepared(spec.data, tokenizer, Path(spec.cache), spec.evaluated, spec.written, resuming=bool(spec.resume))
    data.check_rows(Path(spec.base))
    if not data.is_as_recorded and os.environ.get("RANK", "0") == "0":
        data.record()
    given = checked_arguments(spec.arguments)
    if given.get("use_cpu") and given.get("deepspeed"):
        _without_shared_memory_op()
    try:
        arguments = transformers.TrainingArguments(**given)
    except ValueError as error:
        raise UsageError(f"train.args: {error}") from None
    sequences_a_step = arguments.train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size
    tokens_a_step = data.token_count / len(data.train) * sequences_a_step
    if spec.tokens:
        arguments.max_steps = math.ceil(spec.tokens / tokens_a_step)

    if arguments.use_cpu and arguments.deepspeed:
        import deepspeed

        deepspeed.init_distributed("gloo")  # accelerate does this only for GPUs, and ZeRO-3 needs it to load a model.
    transformers.set_seed(arguments.seed)
    model = model_to_train(spec, arguments)
    if spec.keeps_freed_memory:
        keep_freed_memory()
    vars(tokenizer).pop("borrowed", None)
    trainer = SupervisedTrainer(
        model=model,
        args=arguments,
        train_dataset=data.train,
        eval_dataset=data.validation,
        data_collator=partial(collate, isolated=data.is_isolated_in(Path(spec.base))),
        processing_class=tokenizer,
    )
    if (arguments.world_size, trainer.is_deepspeed_enabled) != (spec.world_size, bool(arguments.deepspeed)):
        found = f"{arguments.world_size} processes {'with' if trainer.is_deepspeed_enabled else 'without'} ZeRO"
        raise InputError(
            f"the launcher gave {found}, which is not what regraft planned. Unset any ACCELERATE_* variables."
        )
    trainer.train_supervised(spec.resume, tokens_a_step, RouterBalancer(model, spec.router_bias_rate))


def _without_shared_memory_op() -> None:
    """Turns off DeepSpeed's optional all-reduce through shared memory.

    On a CPU, compiling it takes minutes, and it leaves shared memory behind.
    """
    import deepspeed.ops

    for name in deepspeed.ops.__compatible_ops__:
        if "shm" in name:
            deepspeed.ops.__compatible_ops__[name] = False


def main() -> int:
    # DeepSpeed's launcher puts --local_rank before the spec.
    spec = TrainerSpec.model_validate_json(Path(sys.argv[-1]).read_bytes())
    try:
        train(spec)
    except (InputError, UsageError) as error:
        print(PERMANENT_ERROR + " ".join(str(error).splitlines()), flush=True)
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
