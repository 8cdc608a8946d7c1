"""Checks that a config describes the tensors beside it, and mends it where it can."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from regraft.checkpoints.weights.tensors import Shape
from regraft.core.formatting import few
from regraft.graft.config.spelling import Section
from regraft.graft.model_config import is_tied, sections, setting
from regraft.graft.names import is_head, is_in_a_misplaced_tower, is_vocabulary

Shapes = Mapping[str, Shape]

_TOWER = re.compile(r"(^|[._])(vision|visual|audio|image|multi_modal|mm)[._]")
_OTHER_SENSES = re.compile(r"vision|visual|audio|image|img|mm_|modal|thinker")
_LAYER = re.compile(r"(?:language_model\.)?(?:model\.)?(?:language_model\.)?layers\.(\d+)\.")


def is_text_only(config: Section) -> bool:
    """True if no setting of the config is about images or audio."""
    return not any(_OTHER_SENSES.search(key) for key, value in config.items() if value and "token" not in key)


def is_in_a_tower(name: str) -> bool:
    """True if a tensor belongs to a tower: the vision or audio part of a multimodal model."""
    return _TOWER.search(name) is not None


def follow_tensors(config: Section, shapes: Shapes, instruct: Section) -> None:
    """Corrects `config` in place to match the stored tensors, whose `shapes` are given by name.

    It sets whether the head is tied to the embedding, and sets the number of multi-token-prediction layers to 0 if none
    is stored.
    """
    has_head = _has_own_head(shapes)
    if has_head is not None and has_head == is_tied(config) and (has_head or (instruct and is_tied(instruct))):
        for section in sections(config):
            section["tie_word_embeddings"] = not has_head
    count, stated = _layer_count(shapes), setting(config, "num_hidden_layers")
    if count == stated and setting(config, "num_nextn_predict_layers") and not any("mtp" in name for name in shapes):
        for section in (part for part in sections(config) if "num_nextn_predict_layers" in part):
            section["num_nextn_predict_layers"] = 0


def disagreements(config: Section, shapes: Shapes) -> Iterator[str]:
    """Yields each way in which the config contradicts the tensors.

    Manifests store these sentences, and `verify` compares them word for word, so their wording must not change.
    """
    has_head, towers = _has_own_head(shapes), list(filter(is_in_a_tower, shapes))
    ties = {section.get("tie_word_embeddings") for section in sections(config)}
    if has_head and True in ties and False not in ties:
        yield "says that the head is tied to the embedding, so transformers 4 drops the head that is stored"
    if has_head is False and False in ties and True not in ties and "CausalLM" in str(config.get("architectures")):
        yield "says that the head is not tied to the embedding, and none is stored"
    if towers and is_text_only(config):
        yield f"is of a text model, which has no place for {few(towers)}"
    elif misplaced := list(filter(is_in_a_misplaced_tower, towers)):
        yield f"describes a tower that is stored where transformers does not find it: {few(misplaced)}"
    if config.get("vision_config") and not towers:
        yield "describes a vision tower, and none is stored"
    rows = {shape[0] for name, shape in shapes.items() if is_vocabulary(name) and len(shape) == 2}
    if rows and isinstance(size := setting(config, "vocab_size"), int) and size not in rows:
        yield f"has a vocab_size of {size}, and the embedding has {max(rows)} rows"
    count, stated = _layer_count(shapes), setting(config, "num_hidden_layers")
    extra: Any = setting(config, "num_nextn_predict_layers") or 0
    if count and isinstance(stated, int) and count not in (stated, stated + extra):
        yield f"has {stated} layers, and {count} are stored"


def _has_own_head(shapes: Shapes) -> bool | None:
    """True if the model stores an output head apart from its embedding. None if no embedding is recognised."""
    matrices = {name: shape for name, shape in shapes.items() if is_vocabulary(name) and len(shape) == 2}
    embeddings = {shape for name, shape in matrices.items() if not is_head(name)}
    return any(is_head(name) and shape in embeddings for name, shape in matrices.items()) if embeddings else None


def _layer_count(shapes: Shapes) -> int:
    return max((int(found[1]) + 1 for name in shapes if (found := _LAYER.match(name))), default=0)
