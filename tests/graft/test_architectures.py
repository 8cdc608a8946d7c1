import json

import pytest
import torch

from regraft import graft_checkpoint
from regraft.graft.conversion import unfilled_parameters
from tests.support.architectures import CAUSAL, OTHERS, tiny
from tests.support.models import assert_same, load_whole, make_family, rewrite, weights

TOKENS = torch.tensor([[1, 7, 19, 12, 30, 8]])


@torch.no_grad()
def logits(model):
    decoder = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=TOKENS, use_cache=False, **decoder).logits


@pytest.mark.full
@pytest.mark.parametrize("architecture", [*CAUSAL, *OTHERS])
def test_a_graft_has_the_weights_and_logits_of_one_made_in_memory(tmp_path, out, architecture):
    model = tiny(architecture)
    family, kind = make_family(tmp_path, model), type(model)
    ours, base, instruct = (
        {name: tensor.clone() for name, tensor in load_whole(folder, kind).state_dict().items()}
        for folder in (family.checkpoint, family.base, family.instruct)
    )
    plain = load_whole(family.checkpoint, kind)
    ungrafted = logits(plain)

    def check(expected, **inputs):
        assert not graft_checkpoint(family.checkpoint, out, **inputs, save_dtype="fp32").report.passed_through
        grafted = load_whole(out, kind)
        assert_same(grafted.state_dict(), expected)
        plain.load_state_dict(expected)
        torch.testing.assert_close(logits(grafted), logits(plain))
        assert not torch.allclose(logits(grafted), ungrafted, atol=1e-4)

    config, stored = json.loads((family.base / "config.json").read_text()), weights(family.base)
    assert not unfilled_parameters(config, stored)
    assert unfilled_parameters(config, [name for name in stored if ".0." not in name])

    with_pair = {name: (ours[name] - base[name]) + instruct[name] for name in ours}
    check(with_pair, **family.pair)
    check({name: ours[name] + (instruct[name] - base[name]) for name in ours}, residual=family.residual)
    rewrite(family.checkpoint, lambda _: ours)  # With the names that ZeRO and FSDP save.
    check(with_pair, **family.pair)
