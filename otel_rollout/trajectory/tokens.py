"""The names under which trainers pass values for each token, and the stretches of a mask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from otel_rollout.trajectory.lazy import LazyList

PROMPT_KEYS = ("prompt_ids", "prompt_token_ids", "input_ids", "input_tokens")
RESPONSE_KEYS = ("response_ids", "token_ids", "output_ids", "completion_ids", "output_tokens", "tokens")
MASK_KEYS = ("response_mask", "completion_mask", "loss_mask")
LOGPROB_KEYS = ("response_logprobs", "log_probs", "logprobs", "output_logprobs")
PER_TOKEN_KEYS = frozenset((*PROMPT_KEYS, *RESPONSE_KEYS, *MASK_KEYS, *LOGPROB_KEYS, "attention_mask"))

_AS_ZERO_OR_ONE = b"\0" + b"\1" * 255


def mask_flags(mask: Sequence[Any]) -> Sequence[Any]:
    """The items of a mask in the form that is quickest to read."""
    return mask.flags() if isinstance(mask, LazyList) else mask


def mask_runs(mask: Sequence[Any]) -> list[tuple[bool, int, int]]:
    """Each stretch of a mask as (is it set, start, end)."""
    mask = mask_flags(mask)
    try:
        flags = bytes(mask).translate(_AS_ZERO_OR_ONE)
    except (TypeError, ValueError):
        flags = bytes(map(bool, mask))
    runs, start = [], 0
    while start < len(flags):
        end = flags.find(1 - flags[start], start)
        runs.append((bool(flags[start]), start, start := len(flags) if end < 0 else end))
    return runs
