"""Builds the files beside a graft's weights: the checkpoint's config, with the instruct model's chat settings."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from regraft.checkpoints.layouts.model_files import CONFIG, GENERATION_CONFIG, PROCESSOR_FILES
from regraft.checkpoints.weights.dtypes import SAVE_DTYPES
from regraft.core.errors import InputError
from regraft.core.storage import json_bytes, read_small_file
from regraft.graft.config.agreement import Shapes, follow_tensors, is_text_only
from regraft.graft.config.comparing import differences, position_settings
from regraft.graft.config.files import as_served, flaws
from regraft.graft.config.spelling import ROPE_KEYS
from regraft.graft.lineage import BASE_SAMPLE
from regraft.graft.manifest import Report
from regraft.graft.model_config import sections, setting
from regraft.graft.options import GraftOptions
from regraft.graft.sources import ResidualSource, Source
from regraft.graft.tokenizer import ChatTokenizer, plan_tokenizer

_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_DECIDED_KEYS = (*_TOKEN_KEYS, "use_cache", "vocab_size", "tie_word_embeddings", "num_nextn_predict_layers")


@dataclass(frozen=True)
class Chat:
    """The configs, generation settings and tokenizer from which a graft's own config and tokenizer files are made."""

    chat_sources: list[Source]  # The inputs that are searched, in order, for a file that the checkpoint lacks.
    config: dict[str, Any]
    instruct_config: dict[str, Any]
    generation: dict[str, Any]
    tokenizer: ChatTokenizer

    @property
    def stop_ids(self) -> list[int]:
        return _as_list(self.generation.get("eos_token_id"))

    @cached_property
    def differences(self) -> dict[str, tuple[Any, Any]]:
        return differences(self.config, self.instruct_config)

    @property
    def unexpected_differences(self) -> list[str]:
        """The config keys in which the checkpoint differs from the instruct model, except those that regraft sets."""
        positions = {*position_settings(self.config), *position_settings(self.instruct_config)}
        return [key for key in self.differences if key not in _DECIDED_KEYS and key not in positions]

    @property
    def leaves_towers_out(self) -> bool:
        """True if a multimodal model was trained as a text model. Its graft then gets no vision or audio tower."""
        return is_text_only(self.config) and not is_text_only(self.instruct_config)


def read_chat(checkpoint: Source, residual_source: ResidualSource, report: Report) -> Chat:
    """Reads the configs and tokenizers of a graft's inputs. Warns in `report` if the graft will lack chat settings."""
    chat_sources = [
        source
        for source in (checkpoint, residual_source.base, residual_source.instruct, residual_source.residual)
        if source
    ]
    config_source = next((source for source in chat_sources if source.model_config()), None)
    if config_source is None:
        raise InputError(
            f"{checkpoint.folder}: has no {CONFIG}, so the graft could not be loaded. "
            "Add --base B to take the base model's config."
        )
    instruct = residual_source.instruct or residual_source.residual
    assert instruct
    base, stored = residual_source.base, residual_source.residual
    renamed = stored.json(BASE_SAMPLE).get("renamed_tokens", {}) if stored else {}
    tokenizer = plan_tokenizer(checkpoint.settings, base.settings if base else None, instruct.settings, renamed)
    if not tokenizer.has_template:
        fix = (
            ""
            if residual_source.instruct
            else " Add --instruct I to take it, with the stop tokens, from the instruct model."
        )
        report.warnings.append(f"{instruct.location} has no chat template, so the graft has none.{fix}")
    elif not residual_source.instruct and not tokenizer.instruct_size:
        report.warnings.append(
            f"{instruct.location} has no chat settings, so the graft keeps the checkpoint's. "
            "Add --instruct I to take the instruct model's."
        )
    instruct_config = instruct.model_config()
    generation = _generation(checkpoint, instruct, instruct_config, tokenizer)
    return Chat(chat_sources, config_source.model_config(), instruct_config, generation, tokenizer)


def _generation(
    checkpoint: Source, instruct: Source, instruct_config: dict[str, Any], tokenizer: ChatTokenizer
) -> dict[str, Any]:
    """Returns the graft's generation settings, with every token that ends a reply among its stop ids."""
    generation = instruct.json(GENERATION_CONFIG)
    stop_ids = _as_list(generation.get("eos_token_id"))
    from_config = {key: value for key in _TOKEN_KEYS if (value := setting(instruct_config, key)) is not None}
    if generation:
        generation = tokenizer.special_ids | from_config | generation
    else:
        generation = checkpoint.json(GENERATION_CONFIG) | tokenizer.special_ids | from_config
        generation.pop("use_cache", None)
    if not stop_ids:
        stop_ids = _as_list(generation.get("eos_token_id")) + list(tokenizer.end_of_turn_ids)
    stop_ids = list(dict.fromkeys(stop_ids + _as_list(tokenizer.special_ids.get("eos_token_id"))))
    if stop_ids != _as_list(generation.get("eos_token_id")):
        generation["eos_token_id"] = stop_ids
        # With this mark, transformers may rebuild the settings from config.json, and lose the added ids.
        generation.pop("_from_model_config", None)
    return generation


def _as_list(ids: Any) -> list[int]:
    return [number for number in (ids if isinstance(ids, list) else [ids]) if isinstance(number, int)]


def side_files(
    chat: Chat, options: GraftOptions, shapes: Shapes, grown_to: int | None, report: Report
) -> dict[str, bytes]:
    """Returns the content of a graft's config, tokenizer and processor files, by file name."""
    files = dict(chat.tokenizer.files)
    if not files:
        report.warnings.append(
            "no input has a tokenizer, so the graft has none. Add --instruct I to take the instruct model's."
        )
    for name in () if chat.leaves_towers_out else PROCESSOR_FILES:
        if chat_source := next((source for source in chat.chat_sources if (source.settings / name).is_file()), None):
            files[name] = read_small_file(chat_source.settings / name)
    if chat.generation:
        files[GENERATION_CONFIG] = json_bytes(chat.generation)
    config = _config(chat, options, grown_to)
    follow_tensors(config, shapes, chat.instruct_config)
    _choose_positions(config, chat, options, report)
    _report_settings(config, chat, report)
    return finished(files | {CONFIG: json_bytes(config)}, shapes, chat.chat_sources, report)


def finished(files: dict[str, bytes], shapes: Shapes, sources: list[Source], report: Report) -> dict[str, bytes]:
    """Returns a model's config and tokenizer `files`, mended so that transformers 4 and 5 both load them.

    A flaw that cannot be mended becomes a warning in `report`. `regraft verify` later fails for any flaw that is not
    among those warnings.
    """
    served = as_served(files, [source.settings for source in sources], report.warnings)
    report.warnings += flaws(served, shapes)
    report.settings = report.settings or {}
    return served


def _config(chat: Chat, options: GraftOptions, grown_to: int | None) -> dict[str, Any]:
    config = copy.deepcopy(chat.config)
    config.pop("quantization_config", None)
    dtype = SAVE_DTYPES[options.save_dtype].torch_name
    config["dtype"] = config["torch_dtype"] = dtype
    for section in (value for value in config.values() if isinstance(value, dict)):
        section.update({key: dtype for key in ("dtype", "torch_dtype") if key in section})
    # Gradient checkpointing leaves use_cache off.
    updates = {"use_cache": setting(chat.instruct_config, "use_cache") is not False, **chat.tokenizer.special_ids}
    updates |= {key: value for key in _TOKEN_KEYS if (value := setting(chat.instruct_config, key)) is not None}
    eos = chat.tokenizer.special_ids.get("eos_token_id")
    if eos is not None and eos not in _as_list(updates["eos_token_id"]):
        updates["eos_token_id"] = eos
    if grown_to:
        updates["vocab_size"] = grown_to
    for key, value in updates.items():
        for section in [section for section in sections(config) if key in section] or sections(config)[-1:]:
            section[key] = value
    return config


def _choose_positions(config: dict[str, Any], chat: Chat, options: GraftOptions, report: Report) -> None:
    """Gives `config` the RoPE settings and context length of the checkpoint or the instruct model, as `--rope` says.

    It warns in `report` if the two models differ in those settings.
    """
    ours, theirs = position_settings(chat.config), position_settings(chat.instruct_config)
    if not (differing := [key for key in chat.differences if key in ours or key in theirs]):
        return
    report.rope = {"written": options.rope, "checkpoint": ours, "instruct": theirs}
    other = "instruct" if options.rope == "checkpoint" else "checkpoint"
    report.warnings.append(
        f"{_listed(chat, differing)}. The graft has the {options.rope}'s; "
        f"for the other, use --rope {other} (graft.rope in a config)."
    )
    if options.rope == "instruct":
        section, instruct = sections(config)[-1], sections(chat.instruct_config)[-1]
        for key in ROPE_KEYS:
            section.pop(key, None)
        section.update({key: instruct[key] for key in ROPE_KEYS if key in instruct})


def _report_settings(config: dict[str, Any], chat: Chat, report: Report) -> None:
    changed = differences(chat.config, config)
    report.settings = {
        key: {"checkpoint": ours, "instruct": theirs, "written": changed[key][1] if key in changed else ours}
        for key, (ours, theirs) in chat.differences.items()
    }
    if others := chat.unexpected_differences:
        report.warnings.append(f"{_listed(chat, others)}. The graft has the checkpoint's.")


def _listed(chat: Chat, keys: list[str]) -> str:
    pairs = ((key, *chat.differences[key]) for key in keys)
    return "; ".join(
        f"{key} is {str(ours)[:60]} in the checkpoint and {str(theirs)[:60]} in the instruct model"
        for key, ours, theirs in pairs
    )
