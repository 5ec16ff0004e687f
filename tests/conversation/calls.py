"""Short ways to record model calls and to read their conversation back."""

import contextlib
import json

from otel_rollout import rollout_trace_attr, rollout_trace_op, testing
from tests.conversation.episodes import Letters


class Recorded:
    """Stands for the rollout, once its block has ended."""

    def __getattr__(self, name):
        return getattr(self.captured.rollouts[-1], name)


@contextlib.contextmanager
def rollout(decodes=True):
    recorded = Recorded()
    settings = {"token2text": True, "tokenizer": Letters()} if decodes else {}
    with testing.capture(**settings) as recorded.captured, rollout_trace_attr():
        yield recorded


def traced(result, name="generate", kind="llm", **arguments):
    """Record one call that takes these arguments and returns this result."""
    return rollout_trace_op(lambda **arguments: result, name=name, kind=kind)(**arguments)


def ask(messages, text, **arguments):
    return traced(assistant(text), messages=messages, **arguments)


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def calling(*calls):
    """A reply with a tool call for each (id, name, arguments)."""
    listed = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for id, name, given in calls
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def ids(text):
    return list(map(ord, text))


def texts(thread):
    return [message["content"] for message in thread.messages]


def kinds(recorded):
    return [thread.kind for thread in recorded.threads]


def calls_of(message):
    return [
        (call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message.get("tool_calls", ())
    ]


def conversation(rollout):
    def source(of):
        return of.span and of.span.span_id, *of[1:]

    threads = [
        (t.kind, t.name, t.messages, [s.span_id for s in t.turns], list(map(source, t.sources)), t.rewrites, t.tools)
        for t in rollout.threads
    ]
    return threads, rollout.task_length, [(span.input_messages, span.output_messages) for span in rollout.spans]
