"""Works out the kind of each span that was given none."""

from __future__ import annotations

import functools
import re

from otel_rollout._base import semconv
from otel_rollout.trajectory import genai
from otel_rollout.trajectory.dialects.attributes import declared_kind
from otel_rollout.trajectory.model import Span
from otel_rollout.trajectory.tree import SpanTree

SIDE_KINDS = (semconv.TOOL, semconv.ENV, semconv.REWARD_KIND)
"""A model call under a span of one of these kinds is not the policy's."""

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_REWARD_WORDS = frozenset(("reward", "rewards", "score", "scores", "scorer", "grade", "grader", "ascore", "agrade"))
_MODEL_VERBS = frozenset(
    ("generate", "agenerate", "chat", "achat", "complete", "acomplete", "completion", "acompletion")
)
# What follows one of these words says how a function works, as in `generate_with_scores`, and not what it is.
_QUALIFIERS = frozenset(("with", "without", "by", "from", "for", "using"))
# A function named `lookup_credit_score` or `parse_tool_call` only handles the thing that it names.
_HANDLING_VERBS = frozenset(
    ("generate", "agenerate", "sample", "parse", "extract", "lookup", "look", "search", "fetch", "list", "log", "save")
) | {"load", "read", "write", "print", "plot", "show", "update", "set", "build", "render"}
# Before the word `tool`, one of these says what the tool does, as in `search_tool`.
_TOOL_VERBS = frozenset(("search", "lookup", "fetch", "read", "write", "list", "plot"))


def words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


@functools.lru_cache(maxsize=1024)
def kind_from_name(name: str) -> str | None:
    """By whole words, so that `upgrade_package` has nothing to do with a grade."""
    owner, _, function = name.rpartition(".")
    owner_words, said = words(owner.rpartition(".")[2]), words(function)
    said = said[: next((index for index, word in enumerate(said) if index and word in _QUALIFIERS), None)]
    names_itself = bool(said) and said[0] not in _HANDLING_VERBS
    if owner_words[-1:] == ["tool"]:
        return semconv.TOOL
    if names_itself and not _REWARD_WORDS.isdisjoint([*said, *(owner_words if function == "__call__" else ())]):
        return semconv.REWARD_KIND
    runs_a_tool = names_itself and "tool" in said and said[0] not in ("format", "select", "choose")
    if runs_a_tool or (said[-1:] == ["tool"] and said[0] in _TOOL_VERBS) or function == "execute":
        return semconv.TOOL
    if said[-1:] in (["step"], ["reset"]) and any(word.startswith("env") for word in (*owner_words, *said)):
        return semconv.ENV
    return semconv.LLM if len(said) == 1 and said[0] in _MODEL_VERBS else None


def _gets_another_score(name: str) -> bool:
    """`get_score` scores the rollout, but `get_credit_score` names the score of something else."""
    said = words(name.rpartition(".")[2])
    return said[:1] == ["get"] and _REWARD_WORDS.isdisjoint(said[:2]) and not {"reward", "rewards"} & set(said)


def infer_kinds(tree: SpanTree) -> None:
    first_op = next((span for span in tree.spans if span.kind != semconv.AGENT), None)
    may_be_the_loop = first_op and not first_op.kind and not declared_kind(first_op.attributes)
    above_model_call: set[str | None] = set()
    for span, _ in reversed(tree.walk()):
        calls_model = span.span_id in above_model_call
        if not span.kind:
            span.kind = _infer_kind(span, has_children=span.span_id in tree.children, calls_model=calls_model)
            if span.kind != semconv.LLM and span.scope is None and span.attributes:
                # With content off the worker counted tokens for every call, not knowing which were the model's.
                span.attributes = genai.without_model_attributes(span.attributes)
        if calls_model or span.kind == semconv.LLM:
            above_model_call.add(span.parent_id)
    # A name such as `tool_agent_loop` misleads: what comes first and makes every model call is the policy's loop.
    if first_op and may_be_the_loop and first_op.kind in SIDE_KINDS and first_op.span_id in above_model_call:
        model_calls = (span for span in tree.spans if span.kind == semconv.LLM)
        if all(any(above.kind in SIDE_KINDS for above in tree.ancestors(span)) for span in model_calls):
            first_op.kind = semconv.AGENT


def _infer_kind(span: Span, *, has_children: bool, calls_model: bool) -> str:
    if span.attributes and (declared := declared_kind(span.attributes)):
        return declared
    if span.scope is not None:
        return semconv.FUNCTION
    named = kind_from_name(span.name)
    if named == semconv.REWARD_KIND and not calls_model and _gets_another_score(span.name):
        named = None
    if named not in (None, semconv.LLM):
        return str(named)
    if calls_model:
        return semconv.AGENT
    if named:
        return semconv.LLM
    call = span.call
    if call.choice.mask is not None and not all(call.choice.mask):
        # The result holds tokens that the model did not sample, so this is a loop.
        return semconv.AGENT
    sampled = semconv.OUTPUT_TOKENS in span.attributes or call.choice.token_ids is not None
    if sampled or (call.from_client and call.has_prompt):
        return semconv.LLM
    return semconv.AGENT if has_children else semconv.FUNCTION
