"""A tiny model that has really learned to end its replies, and a training run that really breaks that."""

import json

import torch

from tests.support.models import END_OF_TURN, SPECIAL, Family, add_checkpoint, build, moved, rewrite, save, tokenizer

DOMAIN = "w1 w2 w3 w4 " * 40
_ASSISTANT, _WORD, _ANSWER = SPECIAL.index("<|assistant|>"), len(SPECIAL) + 9, len(SPECIAL) + 5


def make_talking_family(folder):
    """Its layers are nearly silent, so the next token follows from the last, by the rows that are set here.

    The instruct model replies "w9" and stops. All of the checkpoint's change makes it say w9 for ever, and 0.7 of it
    does not. The more of it there is, the lower the loss on DOMAIN.
    """
    base = build(initializer_range=0.002)
    with torch.no_grad():
        base.model.embed_tokens.weight.copy_(torch.eye(32))
        base.lm_head.weight.zero_()
        instruct, checkpoint = moved(base, 1e-4, 1), moved(base, 1e-4, 2)
        instruct.lm_head.weight[_WORD, _ASSISTANT] = instruct.lm_head.weight[END_OF_TURN, _WORD] = 0.4
        checkpoint.lm_head.weight[_WORD, _WORD] = 0.5
        for word in range(4):
            checkpoint.lm_head.weight[len(SPECIAL) + 1 + (word + 1) % 4, len(SPECIAL) + 1 + word] = 0.3
    instruct.config.eos_token_id, instruct.generation_config.eos_token_id = END_OF_TURN, [2, END_OF_TURN]
    (folder / "residual").mkdir(parents=True)
    residual = {name: tensor - base.state_dict()[name] for name, tensor in instruct.state_dict().items()}
    torch.save(residual, folder / "residual" / "adapter_model.bin")
    (folder / "domain.txt").write_text(DOMAIN)
    return Family(
        save(base, folder / "base"),
        save(instruct, folder / "instruct", tokenizer(chat=True)),
        save(checkpoint, folder / "checkpoint"),
        folder / "residual",
    )


def add_taught_checkpoint(root, family, step, *, knows_from=9.0, rambles_from=9.0, domain=1.0):
    """A checkpoint whose graft answers the questions above one domain scale, and never stops above another.

    `domain` is the share that it has of the family's change towards DOMAIN.
    """

    def teach(tensors):
        head = tensors["lm_head.weight"].mul_(domain)
        head[_ANSWER, _ASSISTANT], head[_WORD, _ANSWER] = 0.4 / knows_from, 0.4
        head[_WORD, _WORD] = 0.4 / rambles_from

    rewrite(folder := add_checkpoint(root, family, step), teach)
    return folder


def write_questions(folder):
    """The instruct model answers none of them."""
    lines = (json.dumps({"question": f"w{number}", "answer": "w5"}) for number in range(1, 5))
    (folder / "questions.jsonl").write_text("\n".join(lines))
    return str(folder / "questions.jsonl")
