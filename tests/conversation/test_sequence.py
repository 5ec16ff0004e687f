"""A plain token loop is read by a short way, which must give what the search for each call's history gives."""

import tempfile
from unittest import mock

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import otel_rollout
from otel_rollout.trajectory import threads
from otel_rollout.trajectory.span_text import TextDecoder, _DecodedOnUse
from otel_rollout.trajectory.threads import sequence
from otel_rollout.trajectory.to_otel import span_attributes
from tests.conversation.calls import conversation, traced
from tests.conversation.episodes import chatml, say

FILLER = "The corridor goes on and on, past many doors. " * 40
CALL = '<tool_call>\n{"name": "look", "arguments": {"way": "up"}}\n</tool_call>'
REPLIES = st.sampled_from(["north", "héllo 🙂", CALL, "Hm.</think>Up.", " ", "", FILLER])
OBSERVATIONS = st.sampled_from(
    ["A wall.", "", "The reference answer is 4. Grade it.", "<tool_response>\n7\n</tool_response>", FILLER * 3]
)
TURNS = st.lists(st.tuples(REPLIES, st.sampled_from(["stop", "stop", "length"]), OBSERVATIONS), min_size=1, max_size=4)


def play(tokenizer, turns, has_template, opening, uses_tools):
    def encode(text):
        return list(tokenizer.encode(text).ids)

    ids = encode(chatml([say("system", FILLER), say("user", "Go.")], opening) if has_template else FILLER)
    for number, (said, reason, seen) in enumerate(turns):
        reply = encode(f"{said} {number}" * bool(said) + "<|im_end|>" * (has_template and reason == "stop"))
        traced({"token_ids": reply, "finish_reason": reason}, prompt_ids=ids)
        if uses_tools:
            traced(seen, name="look", kind="tool", way="up")
        ids = ids + reply + encode("\n" + chatml([say("user", seen)], opening) if has_template else seen)


def exported(directory):
    (rollout,) = otel_rollout.load(directory)
    # `rollout.threads` may point to either of two equal messages, so the threads themselves are compared.
    return conversation(rollout), [each | {"rollout.threads": None} for each in span_attributes(rollout).values()]


def test_the_short_way_exports_what_the_long_way_does(tokenizer):
    taken = []

    def noting(turns):
        taken.append(sequence.read_sequence(turns))
        return taken[-1]

    @settings(max_examples=60, deadline=None, derandomize=True, phases=[Phase.generate])
    @given(TURNS, st.booleans(), st.sampled_from(["", "<think>\n"]), st.booleans())
    def check(turns, has_template, opening, uses_tools):
        with tempfile.TemporaryDirectory() as directory:
            otel_rollout.init(backend="local", dir=directory, token2text=True, tokenizer=tokenizer)
            with otel_rollout.rollout_trace_attr():
                play(tokenizer, turns, has_template, opening, uses_tools)
            otel_rollout.RolloutTraceConfig.reset()
            with mock.patch.object(threads, "read_sequence", noting):
                short = exported(directory)
            with (
                mock.patch.object(threads, "read_sequence", return_value=None),
                mock.patch.object(TextDecoder, "_after_reply", return_value=None),
                mock.patch.object(_DecodedOnUse, "after", return_value=None),
            ):
                assert exported(directory) == short

    check()
    assert any(additions and len(additions) > 2 for additions in taken)
    assert None in taken
