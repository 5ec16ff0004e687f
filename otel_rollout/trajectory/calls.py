"""One model call in the one form that every dialect is read into."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from otel_rollout.trajectory.content import Message
from otel_rollout.trajectory.lazy import LazyText


class Text(NamedTuple):
    """A span's token ids, decoded."""

    prompt: str | None
    response: str | None
    stretches: list[tuple[bool, str]] | None = None
    """The response split by its mask, True where the model wrote it. None if the model wrote all of it."""
    delimiters: dict[str, Any] | None = None
    """What the worker learnt of the tokenizer's chat template."""
    other_choices: list[str | None] | None = None
    """The replies after the first, where the worker decoded them because its tokenizer cannot be stored."""
    dropped_spaces: list[str] | None = None
    """From such a worker too: for each reply, the space before it that is lost when it is decoded alone."""


@dataclass(slots=True)
class Choice:
    """One reply that a model call sampled. It may have come as a message, as bare text, as token ids, or as several."""

    message: Message | None = None
    text: str | None = None
    token_ids: Sequence[int] | None = None
    logprobs: Sequence[float | None] | None = None
    mask: Sequence[Any] | None = None
    finish_reason: str | None = None


@dataclass(slots=True)
class ModelCall:
    """A request to a model and what came back."""

    history: Sequence[Any] | None = None
    """The prompt's messages, still in the client's own form, or the JSON text of them."""
    system: Any = None
    """The content of a system message that was given apart from the history."""
    prompt_text: str | LazyText | None = None
    prompt_ids: Sequence[int] | None = None
    tool_definitions: Any = None
    """Still in the client's own form. `Thread.tools` has them in OpenAI's."""
    model: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    """Such as `temperature`, under the names of the GenAI conventions."""
    continues_reply: bool = False
    """Whether the request says that the model is to go on with its last message."""
    echoes: bool = False
    """Whether the request asks for a reply that repeats what it goes on from."""
    previous_id: str | None = None
    """The response whose history the server keeps and puts before this prompt."""
    conversation_id: str | None = None
    """The same, where the request names a conversation that the server keeps."""
    response_id: str | None = None
    choices: list[Choice] = field(default_factory=list)
    from_client: bool = False
    """Whether the reply has the marks of a known client or engine."""
    chosen: int = 0
    """The choice that the rollout went on with. It is the first until the threads have been read."""
    input_tokens: int | None = None
    output_tokens: int | None = None

    @property
    def choice(self) -> Choice:
        """The chosen reply, or an empty one if there is none."""
        return self.choices[self.chosen] if self.choices else Choice()

    @property
    def has_prompt(self) -> bool:
        return bool(self.history) or self.prompt_text is not None or self.prompt_ids is not None

    @property
    def has_reply(self) -> bool:
        return any(choice.message or choice.text or choice.token_ids for choice in self.choices)
