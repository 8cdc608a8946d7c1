import pytest
from transformers import AutoTokenizer

from regraft import RegraftError
from regraft.core import hub
from tests.support.models import assert_same, load_whole, weights

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_NEW_TOKENS = 40


def reply(folder):
    turn = [{"role": "user", "content": "What is the capital of France?"}]
    words = AutoTokenizer.from_pretrained(folder)
    prompt = words.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    tokens = load_whole(folder).float().generate(**prompt, max_new_tokens=MOST_NEW_TOKENS, do_sample=False)
    return words.decode(tokens[0, prompt["input_ids"].shape[1] :])


@pytest.mark.full
@pytest.mark.hub
def test_the_untouched_base_becomes_the_published_instruct_model(cli, out):
    try:
        _, instruct = hub.locate(BASE), hub.locate(INSTRUCT)
    except RegraftError as error:
        pytest.skip(str(error))
    cli("graft", BASE, "--base", BASE, "--instruct", INSTRUCT, "--out", out)
    assert_same(weights(out), weights(instruct))
    answer = reply(out)
    assert answer == reply(instruct)
    assert answer.endswith("<|im_end|>")
