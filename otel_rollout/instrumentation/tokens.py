"""Rollouts that a trainer hands over as tokens: as lists, as padded tensors, or as the text that they decode to."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from otel_rollout._base.forks import delaying_forks
from otel_rollout._base.guard import describe, reraise_interrupt
from otel_rollout.capture import shapes
from otel_rollout.trajectory import templates

# Without these a row cannot be read at all. The others only add to it.
_ESSENTIAL = ("input_ids", "attention_mask", "loss_mask")
_PER_TOKEN = (*_ESSENTIAL, "logprobs", "versions")
_PER_ROW = ("rewards", "advantages", "sample_index")


class MaskedTokens(NamedTuple):
    """A finished rollout as one unpadded sequence. The lists are equally long."""

    ids: list[int]
    by_model: list[int]
    """1 for each token that the model wrote, and 0 for the others."""
    logprobs: list[float] | None = None
    versions: list[int] | None = None

    @staticmethod
    def from_tensors(tensors: Mapping[str, Any]) -> list[MaskedTokens]:
        """One for each row of the padded tensors that `log_batch` takes. Raises `ValueError` for a wrong shape."""
        rows = TensorRows(tensors)
        return [rows.tokens(row) for row in range(rows.count)]

    @property
    def prompt_length(self) -> int:
        return self.by_model.index(1) if 1 in self.by_model else len(self.ids)

    def as_outputs(self) -> dict[str, Any]:
        start = self.prompt_length
        outputs = {"prompt_ids": self.ids[:start], "response_ids": self.ids[start:]}
        return outputs | {"response_mask": self.by_model[start:]}


def messages_from_text(text: str, role: str) -> list[dict[str, Any]]:
    """The messages in decoded tokens, without the chat template's markers. Unmarked text is from `role`."""
    if role == "assistant":
        template = templates.choose("")
        return [dict(template.reply(template.without_end(text)))]
    return list(map(templates.without_markup, templates.choose(text).split(text, role)[0]))


class TensorRows:
    """The first rows of a dict of tensors, on the host. Raises `ValueError` where they cannot be read."""

    def __init__(self, entry: Mapping[str, Any], limit: int | None = None) -> None:
        size, length = batch_shape(entry)
        self.count = size if limit is None else min(size, limit)
        self.left_out: list[str] = []
        self._arrays: dict[str, Any] = {}
        for name in (*_PER_TOKEN, *_PER_ROW):
            if entry.get(name) is None:
                continue
            try:
                wanted = (size, length) if name in _PER_TOKEN else (size,)
                self._arrays[name] = _first_rows(name, entry[name], wanted, self.count)
            except Exception as error:
                reraise_interrupt(error)
                problem = f"{name} cannot be read ({describe(error)})"
                if name in _ESSENTIAL:
                    raise ValueError(problem) from error
                self.left_out.append(problem)

    def value(self, name: str, row: int) -> Any:
        return self._arrays[name][row : row + 1].tolist()[0] if name in self._arrays else None

    def tokens(self, row: int) -> MaskedTokens:
        arrays = self._arrays
        real = arrays["attention_mask"][row] != 0 if "attention_mask" in arrays else slice(None)
        kept = {name: arrays[name][row][real] for name in _PER_TOKEN if name in arrays}
        ids = kept["input_ids"].astype(int).tolist()
        return MaskedTokens(
            ids,
            (kept["loss_mask"] != 0).astype(int).tolist() if "loss_mask" in kept else [0] * len(ids),
            kept["logprobs"].tolist() if "logprobs" in kept else None,
            kept["versions"].astype(int).tolist() if "versions" in kept else None,
        )


def batch_shape(entry: object) -> tuple[int, int]:
    """Rows and columns, read without touching the data."""
    if not isinstance(entry, Mapping):
        raise ValueError(f"it is a {type(entry).__name__}, not a dict of tensors or None")
    if entry.get("input_ids") is None:
        raise ValueError("it has no input_ids")
    shape = _shape(entry["input_ids"])
    if len(shape) != 2:
        raise ValueError(f"input_ids has shape {list(shape)}, not [batch, time]")
    return shape[0], shape[1]


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, (list, tuple)):
        return (len(value), *(_shape(value[0]) if value else ()))
    return tuple(getattr(value, "shape", ()))


def _first_rows(name: str, value: Any, wanted: tuple[int, ...], count: int) -> Any:
    with delaying_forks():
        import numpy

    shape = _shape(value)
    is_shared = name in _PER_ROW and not shape and (name == "sample_index" or wanted == (1,))
    if shape != wanted and not is_shared and not (name in _PER_ROW and shape == (*wanted, 1)):
        raise ValueError(f"its shape is {list(shape)} where {list(wanted)} is needed")
    if type(value).__name__ == "RTensor":
        # AReaL's handle on a worker's tensor. Fetching fills the handle in, and the trainer's must stay light.
        value = copy.copy(value).to_local()
    kept = value if is_shared else value[:count]
    is_tensor = shapes.reader_for(type(kept))[0] is shapes.Shape.TENSOR
    array = numpy.asarray(shapes.tensor_on_host(kept) if is_tensor else kept)
    if name != "sample_index" and array.dtype.kind not in "biuf":
        array = array.astype(float)
    return array.repeat(count) if is_shared else array.reshape(count, *wanted[1:])
