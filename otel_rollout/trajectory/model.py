"""A rollout as people think of it: tags, an outcome, a conversation and a tree of spans."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from otel_rollout._base import semconv
from otel_rollout._base.properties import on_first_use
from otel_rollout.trajectory.calls import ModelCall
from otel_rollout.trajectory.calls import Text as Text
from otel_rollout.trajectory.content import Message as Message
from otel_rollout.trajectory.dialects import read_call
from otel_rollout.trajectory.dialects.reading import holds_numbers
from otel_rollout.trajectory.lazy import Deferring, deferrable, plain
from otel_rollout.trajectory.span_text import TextDecoder, whole_text

# The kinds of thread.
POLICY = "policy"
JUDGE = "judge"
SUB_AGENT = "sub-agent"
SIMULATED_USER = "simulated user"
DISCARDED = "discarded"
OTHER = "other"


class Event(NamedTuple):
    """Something that happened at one moment of a span, such as an exception."""

    name: str
    time_ns: int
    attributes: dict[str, Any]


class StoredValues(msgspec.Struct):
    """A span's values as the journal gives them, with their long parts still lazy."""

    inputs: dict[str, Any]
    read_outputs: Callable[[], Any]
    """Many readers need no tool's result, so even the lazy form is made on use."""
    text: Text | None
    """Set where the worker had to decode the tokens itself."""
    find_decoder: Callable[[], TextDecoder | None] | None


@deferrable("inputs", "outputs", "text", "input_messages", "output_messages")
@dataclass
class Span(Deferring):
    """One traced call. `inputs`, `outputs` and `text` are whole, and are restored when they are first used."""

    span_id: str
    parent_id: str | None
    name: str
    kind: str
    start_ns: int
    end_ns: int | None
    outcome: str
    error: str | None = None
    inputs: dict[str, Any] = field(default_factory=dict)
    outputs: Any = None
    attributes: dict[str, Any] = field(default_factory=dict)
    text: Text | None = None
    input_messages: list[Message] = field(default_factory=list)
    """On a model span, what its prompt added to the conversation."""
    output_messages: list[Message] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    links: list[tuple[str, str]] = field(default_factory=list)
    scope: str | None = None
    """The instrumentation scope, where another library opened the span."""
    otel_kind: str = "INTERNAL"
    tokenizer: str | None = None
    """The content hash of the stored tokenizer that decodes its ids."""
    is_trimmed = False
    """Whether its inputs and outputs have been through an export, and lack what that leaves out."""
    clock_shift_ns = 0
    """What to add to its times to compare them with those of spans from other machines. `SpanTree` sets it."""
    received_attributes = None  # type: dict[str, Any] | None
    """For a span that came over OTLP, its attributes as they were sent."""

    def restore_on_use(self, stored: StoredValues) -> None:
        self.__dict__["_stored"] = stored
        self.defer(**_RESTORERS)

    @property
    def lazy_inputs(self) -> dict[str, Any]:
        """`inputs` with its long parts left lazy, for code that visits every span."""
        state = self.__dict__
        inputs: dict[str, Any] = state["inputs"] if "inputs" in state else state["_stored"].inputs
        return inputs

    @property
    def lazy_result(self) -> Any:
        """What the call returned, with its long parts left lazy."""
        state = self.__dict__
        if "outputs" in state:
            return state["outputs"]
        return state["_result"] if "_result" in state else state.setdefault("_result", state["_stored"].read_outputs())

    @property
    def lazy_outputs(self) -> Any:
        """The same with `prompt_text` and `response_text` added, as in `outputs`."""
        result = self.lazy_result
        if result is None or (text := self.lazy_text) is None:
            return result
        outputs = result.copy() if isinstance(result, dict) else {"output": result}
        for key, value in (("prompt_text", text.prompt), ("response_text", text.response)):
            if value is not None:
                outputs.setdefault(key, value)
        return outputs

    @property
    def lazy_text(self) -> Text | None:
        """`text`, in which the strings and the stretches may be lazy."""
        state = self.__dict__
        text: Text | None = state["text"] if "text" in state else state["_stored"].text
        return text or self._decoded_text

    @on_first_use
    def _decoded_text(self) -> Text | None:
        # A tool seldom has ids, and looking for a list of numbers is cheaper than reading it as a model call.
        if self.kind == semconv.TOOL and not (holds_numbers(self.lazy_inputs) or holds_numbers(self.lazy_result)):
            return None
        return decoder.lazy_text(self.call) if (decoder := self.decoder) else None

    @on_first_use
    def decoder(self) -> TextDecoder | None:
        stored: StoredValues | None = self.__dict__.get("_stored")
        return stored.find_decoder() if stored and stored.find_decoder else None

    @property
    def may_have_text(self) -> bool:
        """As `has_text`, but without loading the tokenizer to find out."""
        state = self.__dict__
        return self.tokenizer is not None or (state["text"] if "text" in state else state["_stored"].text) is not None

    @property
    def has_text(self) -> bool:
        return self.lazy_text is not None

    @on_first_use
    def call(self) -> ModelCall:
        """The span read as a model call, in whichever dialect."""
        return read_call(self.lazy_inputs, self.lazy_result, self.attributes)

    @property
    def duration_s(self) -> float:
        return ((time.time_ns() if self.end_ns is None else self.end_ns) - self.start_ns) / 1e9

    @property
    def input_tokens(self) -> int | None:
        return _count(self.attributes.get(semconv.INPUT_TOKENS))

    @property
    def output_tokens(self) -> int | None:
        return _count(self.attributes.get(semconv.OUTPUT_TOKENS))


_RESTORERS: dict[str, Callable[[Span], Any]] = {
    "inputs": lambda span: plain(span.lazy_inputs),
    "outputs": lambda span: plain(span.lazy_outputs),
    "text": lambda span: whole_text(span.lazy_text),
}


def stored_span(fields: dict[str, Any], stored: StoredValues) -> Span:
    """`fields` has all but the stored ones. Readers make many spans, and this is quicker than `Span.__init__`."""
    span = Span.__new__(Span)
    fields["_stored"], fields["_makers"] = stored, _RESTORERS
    span.__dict__ = fields
    return span


class Source(NamedTuple):
    """Where one message of a thread comes from."""

    span: Span | None = None
    """The tool's span for a result, where it is known. Else the model call that said the message or first saw it."""
    sampled: bool = False
    """Whether the thread's model said it in this rollout, which is not so for a worked example."""
    failed: bool = False
    """Whether it is the result of a tool call that failed."""
    answers: dict[str, Any] | None = None
    """For a result, the entry of the reply's `tool_calls` that asked for it."""


class Rewrite(NamedTuple):
    """A place where a prompt did not simply add to the history."""

    index: int  # type: ignore[assignment]
    """The first message after it."""
    reason: str
    edits: list[Message]
    """Earlier messages in the changed form that the model saw from here on. The thread holds their first form."""


@deferrable("sources", "tools")
@dataclass
class Thread(Deferring):
    """One conversation of a rollout: the policy's, a judge's, a sub-agent's, or one that ends in an unused reply."""

    kind: str = POLICY
    """`policy`, `judge`, `sub-agent`, `simulated user`, `discarded` or `other`."""
    name: str = ""
    """The model's name where the calls give one, and else the name of their op."""
    messages: list[Message] = field(default_factory=list)
    turns: list[Span] = field(default_factory=list)
    """Its model calls, in the order of the conversation."""
    sources: list[Source] = field(default_factory=list)
    """One for each message."""
    rewrites: list[Rewrite] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The definitions of the tools that its requests offered, in OpenAI's form."""
    task_length: int | None = None
    """How many of the messages were in the first prompt, where that is known."""
    shared: int = 0
    """How many of the first messages are those of the thread that this one branches from."""


@dataclass(frozen=True)
class Annotation:
    """Facts that were added after the rollout."""

    rollout_id: str
    span_id: str
    time_ns: int
    fields: dict[str, Any]
    project_name: str
    resource: dict[str, Any] = field(default_factory=dict)


@deferrable("turns", "messages", "task_length", "threads")
@dataclass
class Trajectory(Deferring):
    """One rollout. Its conversation is worked out when it is first used."""

    id: str
    project_name: str
    tags: dict[str, Any]
    """All five, with None for those that were not given."""
    group_id: str | None
    outcome: str
    fields: dict[str, Any]
    """Everything set or annotated, the reward included."""
    spans: list[Span]
    """In start order, parents before their children."""
    turns: list[Span]
    """The policy's model calls: not those of a judge or a tool, and not those nested in another."""
    messages: list[Message]
    task_length: int | None = None
    """How many of the messages were in the first prompt, where that is known. Worked examples count too."""
    annotations: list[Annotation] = field(default_factory=list)
    resource: dict[str, Any] = field(default_factory=dict)
    context: dict[str, str] = field(default_factory=dict)
    """What the backends asked the worker to note, such as the trainer's MLflow run."""
    run_directory: Path | None = None
    """Where in a journal it was read from."""
    threads: list[Thread] = field(default_factory=list)
    """Every conversation in the rollout, the policy's first."""

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The definitions of the tools that the policy was offered, in OpenAI's form."""
        return self.threads[0].tools if self.threads else []

    @property
    def root(self) -> Span | None:
        """None for the part of a rollout that ran in another process."""
        return next((span for span in self.spans if span.parent_id is None), None)

    @property
    def reward(self) -> float | None:
        """None where the rollout is unscored or its score is not a finite number."""
        return finite_number(self.fields.get("reward"))

    @property
    def rewards(self) -> dict[str, Any]:
        parts = self.fields.get("rewards")
        return parts if isinstance(parts, dict) else {}

    @property
    def start_ns(self) -> int:
        return (self.root or self.spans[0]).start_ns

    @property
    def duration_s(self) -> float:
        return (self.root or self.spans[0]).duration_s

    def task_and_response(self) -> tuple[list[Message], list[Message]]:
        """The task as it was posed, and everything from the policy's first reply on."""
        length = self.task_length
        if length is None:
            replies = (index for index, message in enumerate(self.messages) if message["role"] == "assistant")
            length = next(replies, len(self.messages))
        return self.messages[:length], self.messages[length:]

    def summary(self) -> dict[str, Any]:
        """The object that `otel-rollout ls --json` prints."""
        reward = self.reward
        return {
            "id": self.id,
            **self.tags,
            "project_name": self.project_name,
            "group_id": self.group_id,
            "outcome": self.outcome,
            "reward": reward,
            "span_count": len(self.spans),
            "duration_s": self.duration_s,
            "fields": {name: value for name, value in self.fields.items() if name != "reward" or reward is None},
        }


def finite_number(value: object) -> float | None:
    """The value as a float, or None unless it is a finite number."""
    try:
        return float(value) if isinstance(value, (int, float)) and math.isfinite(value) else None
    except OverflowError:
        return None


def merge_fields(fields: dict[str, Any], later: dict[str, Any]) -> None:
    """The later value wins, part by part in `rewards`."""
    for name, value in later.items():
        earlier = fields.get(name)
        joins = name == "rewards" and isinstance(earlier, dict) and isinstance(value, dict)
        fields[name] = {**fields[name], **value} if joins else value


def _count(value: object) -> int | None:
    return value if type(value) is int else None
