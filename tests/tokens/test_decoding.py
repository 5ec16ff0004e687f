"""These run under every supported version of `tokenizers`. `stored/` has files in the formats of 0.x and of 1.0."""

import functools
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

import otel_rollout
from otel_rollout import rollout_trace_attr, rollout_trace_op
from otel_rollout.trajectory.calls import Choice, ModelCall
from otel_rollout.trajectory.decoding import Decoder, decoder_from_json
from otel_rollout.trajectory.span_text import TextDecoder, whole_text
from otel_rollout.trajectory.tokens import mask_runs
from tests.support.environment import model_directory
from tests.support.recording import only_rollout, rollouts

STORED = Path(__file__).parent / "stored"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "<|im_start|>user\nWhat is 2 + 3? 你好<|im_end|>\n<|im_start|>assistant\n"
REPLY = "It is 5.<|im_end|>"


def path_of(kind, version=0):
    return model_directory() / "tokenizer.json" if kind == "real" else STORED / f"{kind}-{version}.json"


@functools.cache
def library(kind):
    tokenizer = Tokenizer.from_file(str(path_of(kind)))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


@functools.cache
def vocabulary_size(kind):
    return library(kind).get_vocab_size()


@functools.cache
def ours(kind, version=0):
    return decoder_from_json(path_of(kind, version).read_bytes())


def decode_call(decoder, prompt, response, mask):
    return whole_text(decoder.lazy_text(ModelCall(prompt_ids=prompt, choices=[Choice(token_ids=response, mask=mask)])))


def record(tokenizer, prompt_ids, reply_ids, **options):
    otel_rollout.init(project_name="p", backend="local", token2text=True, tokenizer=tokenizer, **options)

    @rollout_trace_op(kind="llm")
    def generate(prompt_ids):
        return {"token_ids": reply_ids}

    with rollout_trace_attr(step=1):
        generate(prompt_ids)
    return [(message["role"], message["content"]) for message in only_rollout().messages]


def converse(kind, tokenizer, **options):
    prompt = library(kind).encode(PROMPT).ids
    return record(tokenizer, prompt, library(kind).encode(PROMPT + REPLY).ids[len(prompt) :], **options)


@pytest.mark.parametrize("options", [{}, {"redactor": lambda text: text}], ids=["in the reader", "in the worker"])
@pytest.mark.parametrize("given_as", ["a name", "a directory", "a file", "an object", "a compiled object"])
def test_a_rollout_is_decoded_however_the_tokenizer_is_given(given_as, options):
    tokenizer = {
        "a name": lambda: MODEL,
        "a directory": model_directory,
        "a file": lambda: str(path_of("real")),
        "an object": lambda: Tokenizer.from_file(str(path_of("real"))),
        "a compiled object": lambda: library("real"),
    }[given_as]()
    assert converse("real", tokenizer, **options) == [("user", "What is 2 + 3? 你好"), ("assistant", REPLY)]


@pytest.mark.parametrize("version", [0, 1])
@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_a_tokenizer_that_either_version_stored_is_read(kind, version):
    assert converse(kind, path_of(kind, version)) == [("user", "What is 2 + 3? 你好"), ("assistant", REPLY)]


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
@pytest.mark.parametrize("unknown", [-100, 1000123456, 2**40])
def test_an_id_outside_the_vocabulary_leaves_a_mark(kind, unknown):
    ids = library(kind).encode("你").ids
    assert record(path_of(kind), [*ids, unknown, *ids], ids)[0] == ("user", f"你<id {unknown}>你")


@pytest.mark.parametrize(
    ("kind", "version"), [("real", 0), ("byte_level", 0), ("byte_level", 1), ("sentencepiece", 0), ("sentencepiece", 1)]
)
@settings(deadline=None, max_examples=150)
@given(data=st.data())
def test_any_ids_decode_as_in_the_library(kind, version, data):
    any_ids = st.lists(st.integers(0, vocabulary_size(kind) - 1))
    cut_text = st.tuples(st.text(), st.slices(20)).map(lambda pair: library(kind).encode(pair[0]).ids[pair[1]])
    ids = data.draw(any_ids | cut_text)
    assert ours(kind, version).decode(ids) == library(kind).decode(ids, skip_special_tokens=False)


def test_every_id_of_a_real_vocabulary_decodes_as_in_the_library():
    ids = list(range(library("real").get_vocab_size()))
    assert ours("real").decode(ids) == library("real").decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
@settings(deadline=None, max_examples=200)
@given(text=st.text("is 你é\n", min_size=1), data=st.data())
def test_decoding_turn_by_turn_gives_the_text_of_the_whole(kind, text, data):
    ids, decoder = library(kind).encode(text).ids, TextDecoder(ours(kind))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(ids)), min_size=2, max_size=8)))
    for start, end in zip(cuts[::2], cuts[1::2], strict=False):
        mask = data.draw(st.lists(st.integers(0, 1), min_size=end - start, max_size=end - start))
        decoded = decode_call(decoder, ids[:start], ids[start:end], mask)
        for ours_text, stretch in ((decoded.prompt, ids[:start]), (decoded.response, ids[start:end])):
            # Where byte fallback meets half a character, it also spoils the whole characters beside it.
            assert ours_text == (whole := ours(kind).decode(stretch)) or (kind == "sentencepiece" and "\ufffd" in whole)


def test_an_added_token_reads_as_it_was_written():
    tokenizer = Tokenizer.from_file(str(path_of("byte_level")))
    tokenizer.add_tokens(["café"])
    added = library("byte_level").get_vocab_size()
    assert record(tokenizer, [added], [added]) == [("user", "café"), ("assistant", "café")]


def test_each_token_is_decoded_once():
    decoded = []
    decoder = TextDecoder(Decoder(lambda ids: decoded.extend(ids) or "x" * len(ids), needs_context=False))
    ids = list(range(50))
    decode_call(decoder, ids[:10], ids[10:], [1] * 10 + [0] * 20 + [1] * 10)
    decode_call(decoder, ids[:10], ids[10:20], None)
    decode_call(decoder, ids[:40], ids[40:], None)
    assert sorted(decoded) == ids


def read_tasks(tasks):
    """Records and indexes a rollout for each task, and returns a function that reads their prompts afresh."""
    otel_rollout.init(project_name="p", backend="local", token2text=True, tokenizer=MODEL)
    generate = rollout_trace_op(kind="llm")(lambda prompt_ids: {"token_ids": [30]})
    for number, task in enumerate(tasks):
        with rollout_trace_attr(step=1, rollout_n=number):
            generate(library("real").encode(task).ids)
    assert len(rollouts()) == len(tasks)
    return lambda: [each.messages[0]["content"] for each in sorted(rollouts(), key=lambda each: each.tags["rollout_n"])]


def test_a_group_has_its_task_decoded_once_and_a_similar_task_keeps_its_own_text(monkeypatch):
    tasks = [f"{'Count. ' * 40}From {digit}. {'Go on. ' * 40}" for digit in "112121"]
    read, decoded, decode = read_tasks(tasks), [], Decoder.decode
    monkeypatch.setattr(Decoder, "decode", lambda self, ids: decoded.append(len(ids)) or decode(self, ids))
    assert read() == tasks
    assert sum(length > 100 for length in decoded) == 2


def test_a_task_that_was_read_before_loses_a_secret_that_is_set_later(monkeypatch):
    task = f"{'Count. ' * 40}Then say q7Zk29xTw4."
    read = read_tasks([task])
    assert read() == [task]
    monkeypatch.setenv("SERVICE_API_KEY", "q7Zk29xTw4")
    assert read() == [task.replace("q7Zk29xTw4", "[REDACTED]")]


@pytest.mark.parametrize("mask", [[1, 1, 0, 1], [1.0, 0.5, 0.0, 1.0], [True, True, False, True], [-1, 300, 0, 2]])
def test_a_mask_of_any_type_splits_alike(mask):
    assert mask_runs(mask) == [(True, 0, 2), (False, 2, 3), (True, 3, 4)]


def test_added_tokens_decode_at_the_ids_that_the_library_gives_them():
    growing = Tokenizer.from_file(str(model_directory() / "tokenizer.json"))
    growing.add_special_tokens(["<look>", "<|im_end|>", "<act>"])
    ready = growing.compile() if hasattr(growing, "compile") else growing
    text = '!"<look>owls<act><|im_end|>'
    assert decoder_from_json(growing.to_str().encode()).decode(ready.encode(text).ids) == text
