import base64
import os
import random
import tracemalloc

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import otel_rollout
from otel_rollout import rollout_trace_attr
from otel_rollout.analysis.token_sequence import token_sequence
from otel_rollout.journal import stored_tapes, values
from otel_rollout.journal.records import TapeChunk
from otel_rollout.journal.tape import MissingBytesError
from otel_rollout.trajectory.lazy import plain, shared_length
from otel_rollout.trajectory.to_otel import span_attributes
from tests.conversation.calls import ask, rollout, traced, user
from tests.support.recording import only_rollout

FORMS = {
    "ids": list,
    "array": np.array,
    "messages": lambda numbers: [user("x" * (number % 200)) for number in numbers],
}


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=40, deadline=None, derandomize=True)
@given(data=st.data())
def test_stored_lists_compare_and_slice_as_plain_ones_do(form, data):
    numbers = st.lists(st.sampled_from([1, 127, 204, 205, 52_685, 70_000]), max_size=20)
    versions = [[7] * 40]
    for _ in range(4):
        earlier = data.draw(st.sampled_from(versions))
        versions.append(earlier[: data.draw(st.integers(32, len(earlier) + 20))] + data.draw(numbers))
    with rollout(decodes=False) as recorded:
        for version in versions:
            traced(None, kind="function", value=FORMS[form](version))
    stored = [span.lazy_inputs["value"] for span in recorded.spans[1:]]
    wanted = [version if form == "array" else FORMS[form](version) for version in versions]
    for _ in range(8):
        first, second, start = (data.draw(st.integers(0, most)) for most in (4, 4, 60))
        pairs = enumerate(zip([*wanted[first], None], [*wanted[second], False], strict=False))
        assert shared_length(stored[first], stored[second]) == next(index for index, (a, b) in pairs if a != b)
        assert stored[first][start:] == wanted[first][start:]
    assert plain(stored) == wanted


def test_reading_a_conversation_restores_each_token_a_few_times_at_most(monkeypatch, tokenizer):
    otel_rollout.init(token2text=True, tokenizer=tokenizer)
    prompt = list(range(300, 400))
    with rollout_trace_attr():
        for turn in range(60):
            prompt += traced({"token_ids": [500 + turn] * 40}, prompt_ids=prompt)["token_ids"] + [900 + turn] * 60
    restored, decode = [], values.decode_numbers
    monkeypatch.setattr(values, "decode_numbers", lambda data: restored.append(len(data)) or decode(data))
    assert only_rollout().messages[-1]["content"] == tokenizer.decode([559] * 40)
    assert sum(restored) < 5 * 3 * len(prompt)


def test_a_picture_is_encoded_once_however_many_prompts_hold_it(monkeypatch):
    otel_rollout.init()
    history = []
    with rollout_trace_attr():
        for turn in range(6):
            history += [user([{"type": "image", "image": Image.new("RGB", (64, 64), (turn, 0, 0))}])]
            history += [ask(history, "click")]
    list(otel_rollout.load())
    encoded, encode = [], values._image
    monkeypatch.setattr(values, "_image", lambda *arguments: encoded.append(1) or encode(*arguments))
    read = only_rollout()
    assert [len(turn.inputs["messages"]) for turn in read.turns] == [1, 3, 5, 7, 9, 11]
    assert len(encoded) == 6


def test_changing_one_spans_inputs_leaves_the_others_alone():
    history = [user(text) for text in "abcd"]
    with rollout() as recorded:
        ask(history, "one"), ask(history, "two")
    recorded.spans[1].inputs["messages"][0]["content"] = "changed"
    assert recorded.spans[1].inputs["messages"][0] == user("changed")
    assert recorded.spans[2].inputs["messages"] == history


@pytest.mark.parametrize("kept_bytes", [10, 10**6])
def test_a_tape_reads_across_chunks_in_any_order_and_knows_its_holes(monkeypatch, kept_bytes):
    monkeypatch.setattr(stored_tapes, "_KEPT_BYTES", kept_bytes)
    data = os.urandom(1000)
    chunks = [(0, 300), (250, 600), (0, 100), (700, 1000)]
    tapes = stored_tapes.StoredTapes(
        [TapeChunk(0, start, zstandard.compress(data[start:end])) for start, end in chunks]
    )
    assert tapes.read(0, [800, 50, 200, 350, 10, 5]) == data[800:850] + data[200:550] + data[10:15]
    with pytest.raises(MissingBytesError):
        tapes.read(0, [590, 20])


def test_a_large_value_whose_file_has_gone_raises_and_never_reads_as_something_else(journal):
    picture = os.urandom(400_000)
    otel_rollout.init(backend="local")
    with rollout_trace_attr(step=1):
        otel_rollout.rollout_trace_op(lambda: picture, name="look")()
    kept, stale = only_rollout(), only_rollout()
    assert kept.spans[1].outputs == picture
    next(journal.rglob("*.journal")).unlink()
    with pytest.raises(FileNotFoundError):
        plain(stale.spans[1].lazy_result)


@pytest.mark.parametrize("form", ["bytes", "anthropic"])
def test_a_reader_holds_each_picture_of_a_history_once(form, monkeypatch):
    monkeypatch.setattr(stored_tapes, "_KEPT_BYTES", 0)
    files, history = [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + os.urandom(300_000) for _ in range(30)], []
    encoded = [base64.b64encode(file).decode() for file in files]
    otel_rollout.init(backend="local")
    with rollout_trace_attr():
        for file, data in zip(files, encoded, strict=True):
            source = {"source": {"type": "base64", "media_type": "image/png", "data": data}}
            history.append(user([{"type": "image", **({"image": file} if form == "bytes" else source)}]))
            history.append(ask(history, "click"))
    recorded = only_rollout()
    tracemalloc.start()
    try:
        urls = [message["content"][0]["image_url"]["url"] for message in recorded.messages[::2]]
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert urls == [f"data:image/png;base64,{data}" for data in encoded]
    assert held < 1.5 * sum(map(len, urls))
    assert recorded.turns[-1].inputs["messages"] == history[:-1]


def test_a_history_with_a_turn_counter_stays_in_a_few_pieces():
    history = [None]
    with rollout(decodes=False) as recorded:
        for turn in range(100):
            history[0] = {"role": "system", "content": f"Turn {turn}."}
            history.append(user(f"Room {turn}. " * 30))
            history.append(ask(history, f"Go {turn}. " * 30))
    assert len(recorded.turns[-1].call.history._reference.ranges) <= 12


@pytest.mark.parametrize("read", [token_sequence, span_attributes])
def test_a_reader_unpacks_each_token_only_a_few_times(read, tokenizer, monkeypatch):
    otel_rollout.init(backend="local", token2text=True, tokenizer=tokenizer)
    rng, ids, unpacked = random.Random(0), [], []
    with rollout_trace_attr():
        for _ in range(60):
            ids += tokenizer.encode(rng.randbytes(100).hex()).ids
            ids += traced({"token_ids": list(tokenizer.encode(rng.randbytes(50).hex()).ids)}, prompt_ids=ids)[
                "token_ids"
            ]
    recorded, decode = only_rollout(), values.decode_numbers
    monkeypatch.setattr(values, "decode_numbers", lambda packed: unpacked.extend(found := decode(packed)) or found)
    read(recorded)
    assert len(ids) <= len(unpacked) < 4 * len(ids)
