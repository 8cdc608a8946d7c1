"""Predicts the size of an undo record."""

# The bytes that an undo record takes for each value. They are a little above the figures in docs/performance.md.
_CORRECTION_16_BITS, _CORRECTION_FP32 = 0.16, {"rounded": 0.3, "exact": 2.3}


_RECORD_INDEX = 2_000


def correction_bytes(values: int, fp32_share: float, undo: str) -> int:
    """Returns the predicted bytes of a checkpoint's undo record, without its copies of the config and tokenizer."""
    if undo == "none":
        return 0
    return int(values * ((1 - fp32_share) * _CORRECTION_16_BITS + fp32_share * _CORRECTION_FP32[undo])) + _RECORD_INDEX
