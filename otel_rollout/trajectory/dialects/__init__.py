"""Turns one call's request and reply, in any client's form, into a `ModelCall`.

Each dialect is recognised by its own marks. What none of them knows stays a value of the span: no reply is invented.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from otel_rollout.trajectory.calls import ModelCall
from otel_rollout.trajectory.dialects import functions
from otel_rollout.trajectory.dialects.attributes import read_attributes
from otel_rollout.trajectory.dialects.reading import as_ids, as_int, as_str, flattened
from otel_rollout.trajectory.dialects.replies import read_client_reply
from otel_rollout.trajectory.dialects.requests import read_request
from otel_rollout.trajectory.lazy import LazyList


def read_call(inputs: Mapping[str, Any], outputs: Any, attributes: Mapping[str, Any] | None = None) -> ModelCall:
    arguments = flattened(inputs)
    call = read_request(arguments)
    samples = (as_int(arguments["n"]) or 1) if "n" in arguments else 1
    if isinstance(outputs, dict) and "yielded" in outputs and outputs.keys() == {"yielded", "returned"}:
        outputs = outputs["yielded"] or outputs["returned"]
    if outputs is not None and not read_client_reply(outputs, call):
        functions.read_reply(outputs, call, samples)
    if call.from_client and call.history is None and call.prompt_text is None:
        _keep_first_prompt(call, arguments.get("prompt"), samples)
    if call.echoes:
        _drop_echo(call)
    if attributes:
        read_attributes(attributes, call)
    return call


def _keep_first_prompt(call: ModelCall, prompts: object, n: int) -> None:
    """A batch of completions has `n` choices for each prompt in turn. Only the first prompt is read."""
    if not isinstance(prompts, (list, LazyList)) or len(prompts) < 2 or len(call.choices) != n * len(prompts):
        return
    text, ids = as_str(prompts[0]), as_ids(prompts[0])
    if text is not None or ids is not None:
        call.prompt_text, call.prompt_ids, call.choices = text, call.prompt_ids or ids, call.choices[:n]


def _drop_echo(call: ModelCall) -> None:
    """With `echo`, a completion's text begins with the prompt."""
    prompt = as_str(call.prompt_text) or ""
    for choice in call.choices:
        choice.text = choice.text and choice.text.removeprefix(prompt)
