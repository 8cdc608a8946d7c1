"""Loads the tokenizer that data is encoded with, and encodes text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from regraft.core import hub
from regraft.core.errors import InputError
from regraft.graft.vocabulary import Tokenizer


def template_source(name: str | None) -> Path | None:
    """Returns the folder of an instruct model or a residual if it has a chat template, and else None."""
    folder = hub.locate(name, weights=False) if name else None
    return folder if folder and Tokenizer(folder).template_text else None


def load_tokenizer(base: Path, template_from: Path | None) -> Any:
    """Loads the base's tokenizer.

    If that has no chat template, the tokenizer in `template_from` is attached to it as `borrowed`.
    """
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(base, trust_remote_code=False)
        if template_from and template_source(str(template_from)) and not tokenizer.chat_template:
            tokenizer.borrowed = AutoTokenizer.from_pretrained(template_from, trust_remote_code=False)
    except Exception as error:  # Each tokenizer class fails in its own way.
        raise InputError(f"{base}: its tokenizer, or the instruct model's, does not load ({error}).") from None
    if not tokenizer("Some text, 1 2 3.", add_special_tokens=False)["input_ids"]:
        raise InputError(f"{base}: has no tokenizer. Save one into the model's folder.")
    return tokenizer


def chat_tokenizer(tokenizer: Any) -> Any:
    """Returns the tokenizer that encodes conversations: the borrowed one, if there is one."""
    return getattr(tokenizer, "borrowed", tokenizer)


def document_marks(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Returns the tokens that open a document, and the tokens that close a document."""
    opening = [tokenizer.bos_token_id] if tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id] else []
    return opening, [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]


def encode(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """Returns each text's token ids, without special tokens.

    It uses all cores, and skips the offsets and masks that transformers' own call computes for each token.
    """
    if tokenizer.is_fast:
        return [
            encoding.ids for encoding in tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        ]
    return list(tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]) if texts else []
