from importlib import import_module

import pytest

from regraft.graft.config.declared import modules_kept_in_fp32


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "glm4_moe", "ernie4_5_moe", "voxtral"])
def test_the_modules_kept_in_fp32_are_those_that_transformers_classes_declare(family):
    module = import_module(f"transformers.models.{family}.modeling_{family}")
    classes = [value for value in vars(module).values() if getattr(value, "__module__", None) == module.__name__]
    declared = {glob for model in classes for glob in getattr(model, "_keep_in_fp32_modules_strict", None) or ()}
    assert set(modules_kept_in_fp32(family)) == declared
    assert bool(declared) == (family != "llama")


@pytest.mark.parametrize("model_type", ["unknown", "../llama", "", "x" * 5000])
def test_an_unknown_model_type_keeps_none(model_type):
    assert modules_kept_in_fp32(model_type) == []
