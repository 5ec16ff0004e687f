import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import otel_rollout
from otel_rollout.index import reading, search, workers
from otel_rollout.index.query import Journal, Query
from tests.analysis.runs import chat, generate, listed, record, recording, traced

TEXTS = [" ".join(f"a{number * factor % 211}b" for factor in range(number % 9)) + "\tend." for number in range(150)]


def tool_call(**arguments):
    call = {"id": "1", "type": "function", "function": {"name": "run", "arguments": json.dumps(arguments)}}
    return [*chat("Q"), {"role": "assistant", "content": None, "tool_calls": [call]}]


@pytest.mark.parametrize(
    ("messages", "wanted"),
    [
        (tool_call(city="大阪の天気"), "大阪の天気"),
        (tool_call(code='x = 1\nprint("good morning")'), '1\nprint("good morning")'),
        (tool_call(body=json.dumps({"place": "Café"})), "café"),
        (chat("Q", json.dumps({"result": "naïve"})), "naïve"),
        (chat("Q", unicodedata.normalize("NFD", "Un café")), "CAFÉ"),
        (chat("Q", "Un café"), unicodedata.normalize("NFD", "café")),
        (chat("Q", "ｶﾀｶﾅ ＡＢＣ"), "カタカナ abc"),
    ],
)
def test_text_is_found_however_it_was_escaped_or_composed(journal, messages, wanted):
    with recording(journal):
        rollout_id = record(messages=messages)
        record(1, messages=chat("Q", "Something else"))
    assert listed("--text", wanted) == listed("--text", wanted) == [rollout_id]
    assert search.snippet(Journal(journal).texts([rollout_id])[rollout_id], wanted)[1]


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    directory = tmp_path_factory.mktemp("many")
    with recording(directory):
        return directory, [record(number, messages=chat(text)) for number, text in enumerate(TEXTS)]


@settings(deadline=None, max_examples=150)
@given(wanted=st.text("ab12 \t.", min_size=1, max_size=6) | st.sampled_from(TEXTS).map(lambda text: text[2:11]))
def test_a_search_finds_exactly_the_rollouts_that_hold_the_text(many, wanted):
    directory, ids = many
    expected = [rollout_id for rollout_id, text in zip(ids, TEXTS, strict=True) if wanted in text]
    assert Journal(directory).ids(Query(text=wanted)) == expected


def test_threads_find_a_phrase_in_the_same_rollouts(many, monkeypatch):
    directory, ids = many
    assert Journal(directory).ids(Query(text="end.")) == ids
    monkeypatch.setattr(search, "_BLOCKS_AT_ONCE", 2)
    assert Journal(directory).ids(Query(text="b\tend")) == [each for number, each in enumerate(ids) if number % 9]


@pytest.mark.parametrize("drifts", [False, True])
def test_a_rollout_of_token_ids_is_searched_as_its_conversation(journal, tokenizer, drifts):
    def converse():
        def ids(text):
            return tokenizer.encode(text).ids

        call = json.dumps({"name": "weather", "arguments": {"city": "大阪"}})
        prompt = ids("<|im_start|>user\nIs it warm?<|im_end|>\n<|im_start|>assistant\n")
        generate(prompt, reply := ids(f"<tool_call>\n{call}\n</tool_call><|im_end|>"))
        result = ids("\n<|im_start|>tool\nSleet all day<|im_end|>\n<|im_start|>assistant\n")
        generate(prompt + reply[drifts:] + result, ids("Take a coat.<|im_end|>"))
        traced("tool", "notify", lambda: "Message sent")()

    with recording(journal, tokenizer=tokenizer, token2text=True):
        rollout_id = record(does=converse)
    for text in ("is it warm?", "大阪", "sleet", "a coat", "message sent"):
        assert listed("--text", text) == [rollout_id], text
    assert listed("--text", "assistant") == []


@pytest.mark.parametrize("ending", ["tools", "the loop's tokens", "nothing"])
@pytest.mark.parametrize("written", ["at the end", "after each call"])
def test_the_first_search_of_a_token_loop_reads_only_its_last_spans(journal, tokenizer, monkeypatch, ending, written):
    def ids(text):
        return tokenizer.encode(text).ids

    def turn(prompt, text):
        generate(prompt, reply := ids(text))
        if written == "after each call":
            otel_rollout.flush()
        return prompt + reply

    def loop():
        task = ids("Count the sheep.")
        whole = traced("function", "turn", turn)(turn(task, " One sheep.") + ids(" Go on."), " Two sheep.")
        for result in ("fence mended", "gate shut") if ending == "tools" else ():
            traced("tool", "work", lambda result=result: result)()
        if ending == "the loop's tokens":
            return {"prompt_ids": task, "response_ids": whole[len(task) :] + ids(" Now sleep.")}

    with recording(journal, tokenizer=tokenizer, token2text=True):
        rollout_id = record(does=otel_rollout.rollout_trace_op(loop))
    assert listed() == [rollout_id]
    monkeypatch.setattr(reading, "read_rollout", None)
    last = {"tools": "\nfence mended\ngate shut", "the loop's tokens": " Now sleep.", "nothing": ""}[ending]
    assert listed("--text", f"Count the sheep. One sheep. Go on. Two sheep.{last}") == [rollout_id]
    assert listed("--text", "sleep") == [rollout_id] * (ending == "the loop's tokens")


def test_a_token_loop_is_searched_again_once_its_tokenizer_is_back(journal, tokenizer, tmp_path):
    with recording(journal, tokenizer=tokenizer, token2text=True):
        rollout_id = record(does=lambda: generate(tokenizer.encode("A riddle").ids, tokenizer.encode(" of owls").ids))
    (stored,) = journal.glob("runs/*/tokenizers")
    stored.rename(tmp_path / "away")
    assert listed("--text", "owls") == []
    (tmp_path / "away").rename(stored)
    assert listed("--text", "owls") == [rollout_id]


def test_a_judges_thread_is_searched_too(journal):
    policy, judge = (traced("llm", "ask", lambda messages, reply=reply: reply) for reply in ("Four.", "Plausible."))
    with recording(journal):
        rollout_id = record(
            does=lambda: (policy(chat("2+2?")), traced("reward", "grade", lambda: judge(chat("Grade it")))())
        )
    assert listed("--text", "plausible") == [rollout_id]


def test_a_changed_rollout_leaves_those_stored_with_it_searchable(journal):
    with recording(journal):
        ids = [record(number, messages=chat("Q", "first draft")) for number in range(3)]
        assert listed("--text", "draft") == ids
        otel_rollout.annotate(ids[1], messages=chat("Q", "final"))
    assert listed("--text", "first draft") == [ids[0], ids[2]]


@pytest.mark.parametrize("program", [workers._PROGRAM, "raise SystemExit"])
def test_other_processes_give_the_same_index_even_if_they_die(many, tmp_path, monkeypatch, program):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(workers, "usable_cores", lambda: 2)
    monkeypatch.setattr(workers, "_SECONDS_FOR_EACH", 1e-9)
    monkeypatch.setattr(workers, "_TIMED_TASKS", 1)
    monkeypatch.setattr(workers, "_PROGRAM", program)
    sent, run = [], workers.Workers._run_elsewhere
    monkeypatch.setattr(workers.Workers, "_run_elsewhere", lambda *given: sent.append(1) or run(*given))
    assert listed("--dir", many[0], "--text", "end.") == many[1]
    assert len(sent) == 4
