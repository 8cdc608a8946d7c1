"""The flags, the config and `graft_checkpoint` all offer the options that `regraft.graft.options` declares."""

import inspect

import pytest

from regraft import graft_checkpoint
from regraft.cli.parser import GRAFT_OPTIONS, given, parse
from regraft.core.errors import UsageError
from regraft.graft.options import INPUTS, OPTIONS, GraftOptions
from regraft.graft.settings import GraftSettings, ModelSettings

FLAGS = """--scale 0.5 --domain-scale 0.7 --save-dtype float16 --keep-instruct lm_head.* --plus-model /safety=0.25
    --allow-partial --allow-unrelated --rope instruct --special-token-rows instruct --device cpu"""


def test_the_function_and_the_config_take_every_option_with_its_default():
    parameters = inspect.signature(graft_checkpoint).parameters.values()
    keywords = {keyword.name: keyword.default for keyword in parameters if keyword.kind is keyword.KEYWORD_ONLY}
    assert keywords == {name: option.default for name, option in {**INPUTS, **OPTIONS}.items()} | {"progress": None}
    assert GraftSettings.model_fields.keys() == {*OPTIONS, "search", "cluster"}
    assert ModelSettings.model_fields.keys() == INPUTS.keys()
    assert GraftSettings().options() == GraftOptions()


def test_every_flag_reaches_the_options():
    values = given(parse(["graft", "checkpoint", "--out", "out", *FLAGS.split()]), *GRAFT_OPTIONS)
    assert values.keys() == OPTIONS.keys()
    options = GraftSettings.model_validate(values).options()
    assert [name for name, value in vars(options).items() if value == getattr(GraftOptions, name)] == ["search"]


@pytest.mark.parametrize("name", ["rope", "special_token_rows", "save_dtype", "scale", "domain_scale"])
def test_a_wrong_value_is_refused_by_the_options_and_by_the_config(name):
    with pytest.raises(UsageError, match="wrong"):
        GraftOptions(**{name: "wrong"})
    with pytest.raises(ValueError, match=name):
        GraftSettings.model_validate({name: "wrong"})
