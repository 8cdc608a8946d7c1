"""Tiny real transformers models, and checkpoints of them."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

SPECIAL = ["<unk>", "<s>", "</s>", "<|user|>", "<|assistant|>", "<|im_end|>"]
WORDS = [f"w{number}" for number in range(26)]
END_OF_TURN = SPECIAL.index("<|im_end|>")
TEMPLATE = (
    "{% for turn in messages %}<|{{ turn.role }}|> {{ turn.content }} <|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
MATRIX = "model.layers.0.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"

transformers.logging.disable_progress_bar()


def tokenizer(*, chat=False, added=(), eos=None):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(SPECIAL + WORDS)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens([*SPECIAL, *added])
    eos = eos or ("<|im_end|>" if chat else "</s>")
    result = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token=eos)
    result.chat_template = TEMPLATE if chat else None
    return result


def build(model_type="llama", seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | {"tie_word_embeddings": False} | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def moved(model, distance, seed):
    """A copy, as if it had been trained a little."""
    duplicate = type(model)(model.config.from_dict(model.config.to_dict()))
    duplicate.load_state_dict(model.state_dict())
    torch.manual_seed(seed)
    with torch.no_grad():
        for weight in duplicate.parameters():
            weight += distance * torch.randn_like(weight)
    return duplicate


def save(model, folder, words=None, **options):
    model.save_pretrained(folder, **options)
    (words or tokenizer()).save_pretrained(folder)
    return folder


@dataclass(frozen=True)
class Family:
    base: Path
    instruct: Path
    checkpoint: Path
    residual: Path  # As the replaced script takes it: a pickled state dict.

    @property
    def pair(self):
        return {"base": self.base, "instruct": self.instruct}

    def copy_to(self, folder):
        return Family(*(shutil.copytree(path, folder / path.name) for path in vars(self).values()))


def make_family(folder, model=None):
    base = model or build()
    instruct, checkpoint = moved(base, 0.002, 1), moved(base, 0.001, 2)
    instruct.config.eos_token_id, instruct.generation_config.eos_token_id = END_OF_TURN, [2, END_OF_TURN]
    (folder / "residual").mkdir(parents=True)
    residual = {name: tensor - base.state_dict()[name] for name, tensor in instruct.state_dict().items()}
    torch.save(residual, folder / "residual" / "adapter_model.bin")
    return Family(
        save(base, folder / "base"),
        save(instruct, folder / "instruct", tokenizer(chat=True)),
        save(checkpoint, folder / "checkpoint"),
        folder / "residual",
    )


def weights(folder):
    return {name: tensor for path in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(path).items()}


def rewrite(folder, change):
    """`change` edits the folder's tensors in place, or returns others."""
    tensors = {name: tensor.clone() for name, tensor in weights(folder).items()}
    changed = change(tensors)
    tensors = changed if isinstance(changed, dict) else tensors
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def expected_graft(checkpoint, base, instruct, dtype=torch.bfloat16):
    ours, base, instruct = map(weights, (checkpoint, base, instruct))
    return {name: (ours[name].float() - base[name].float() + instruct[name].float()).to(dtype) for name in ours}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert torch.equal(actual[name], tensor), name


def load_whole(folder, auto_class=transformers.AutoModelForCausalLM):
    model, loading = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    return model


def add_checkpoint(root, family, step, *, max_steps=1000, **state):
    """The files of a Trainer checkpoint, in Trainer's order. tests/checkpoints holds them against the real writer's."""
    folder = shutil.copytree(family.checkpoint, root / f"checkpoint-{step}", copy_function=shutil.copyfile)
    rewrite(folder, lambda tensors: tensors[MATRIX].add_(step * 1e-6))
    for name in ("training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state.pth"):
        torch.save({"step": torch.tensor(step)}, folder / name)
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "max_steps": max_steps, **state}))
    return folder


def snapshot(folder):
    """Every file's content, but for our own bookkeeping."""
    found = (path for path in folder.rglob("*") if path.is_file() and ".regraft" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def flip_byte(path, position=-1):
    """As a failing disk does it: the size and the time stay."""
    status, content = path.stat(), bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def use_architecture(family, model):
    """Replaces the family's files with another architecture's."""
    for folder in vars(family).values():
        shutil.rmtree(folder)
    make_family(family.base.parent, model)


def resize(folder, rows, words):
    model = load_whole(folder)
    model.resize_token_embeddings(rows, mean_resizing=False)
    save(model, folder, words)


def with_source(root):
    """The steps of the checkpoints that still have their own weights."""
    return sorted(int(path.parent.name.split("-")[1]) for path in root.glob("checkpoint-[0-9]*/model.safetensors"))


def left_in(checkpoint):
    """But for its undo record."""
    return sorted(path.name for path in checkpoint.iterdir() if not path.name.startswith("residued.undo-"))
