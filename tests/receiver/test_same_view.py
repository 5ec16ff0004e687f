"""A receiver's journal shows what the node's shows."""

import base64
import json
import os

import pytest
from otel_rollout_exporters.otlp import OTLPRolloutSpanExporter
from otel_rollout_exporters.otlp.encoding import encode_rollout
from otel_rollout_exporters.otlp.packing import split

import otel_rollout
from otel_rollout.analysis.token_sequence import token_sequence, token_texts
from otel_rollout.trajectory import trimming
from tests.conversation.calls import ask, conversation, user
from tests.receiver import rollouts
from tests.support.otlp_receivers import GRPC
from tests.support.processes import cli, cli_json, run_python, show
from tests.support.recording import only_rollout
from tests.support.serving import Serve


def without_payloads(shown):
    """Exported inputs and outputs leave out what repeats, as the span contract says."""
    spans = [{key: value for key, value in span.items() if key not in ("inputs", "outputs")} for span in shown["spans"]]
    return shown | {"spans": spans}


def send(receiver, rollout, **env):
    exporter = OTLPRolloutSpanExporter(env=receiver.env() | env)
    assert not exporter.deliver([rollout]).loss
    exporter.shutdown()
    return otel_rollout.load(receiver.directory).get(rollout.id)


def test_large_pictures_and_any_resource_arrive_whole_and_can_be_sent_on(tmp_path, journal):
    urls = ["data:image/png;base64," + base64.b64encode(os.urandom(400_000)).decode() for _ in range(3)]
    otel_rollout.init(backend="local")
    with otel_rollout.rollout_trace_attr(step=1):
        history = []
        for url in urls:
            history.append(user([{"type": "image_url", "image_url": {"url": url}}]))
            ask(history, "click")
            history.append({"role": "assistant", "content": "click"})
    recorded = only_rollout()
    recorded.resource = recorded.resource | {"service.name": "entraînement"}
    with Serve(tmp_path / "first") as first, Serve(tmp_path / "second") as second:
        received = send(second, send(first, recorded))
    assert [message["content"][0]["image_url"]["url"] for message in received.messages[::2]] == urls
    assert received.resource["service.name"] == "entraînement"


def test_every_reader_gives_the_same_as_on_the_node(tmp_path, journal, tokenizer):
    with Serve(tmp_path / "central") as receiver:
        os.environ.update(receiver.env(GRPC))
        otel_rollout.init("p", "e", backend="otlp", token2text=True, tokenizer=tokenizer)
        ids = [rollouts.record(kind, tokenizer, kind.__name__) for kind in rollouts.KINDS]
        assert otel_rollout.flush(timeout=120)
    here, there = otel_rollout.load(journal), otel_rollout.load(receiver.directory)
    for rollout_id in ids:
        assert conversation(there.get(rollout_id)) == conversation(here.get(rollout_id))
        assert without_payloads(show(rollout_id, "--dir", receiver.directory)) == without_payloads(show(rollout_id))
    assert {thread.kind for rollout in there for thread in rollout.threads} == {"policy", "judge", "discarded"}
    assert any(thread.rewrites for rollout in there for thread in rollout.threads)
    assert cli_json("ls", "--dir", receiver.directory) == cli_json("ls")
    assert cli_json("ls", "--dir", receiver.directory, "--tool", "add") == cli_json("ls", "--tool", "add")
    without_ids = [finding for finding in cli_json("doctor") if finding["check"] != "token_drift"]
    assert cli_json("doctor", "--dir", receiver.directory) == without_ids
    assert cli("export", "--rows", "chat", "--dir", receiver.directory).stdout == cli("export", "--rows", "chat").stdout
    assert show(ids[0], "--dir", receiver.directory, "--dir", journal) == show(ids[0])


@pytest.mark.parametrize("repeats_kept", [0, trimming.REPEATED_IDS_KEPT])
def test_exported_ids_give_the_same_token_view(shared_receiver, journal, tokenizer, repeats_kept, monkeypatch):
    monkeypatch.setattr(trimming, "REPEATED_IDS_KEPT", repeats_kept)
    otel_rollout.init(token2text=True, tokenizer=tokenizer)
    here = otel_rollout.load(journal).get(rollouts.record(rollouts.tokens, tokenizer, turns=5))
    there = send(shared_receiver, here, OTEL_ROLLOUT_EXPORT_TOKEN_IDS="true")
    ids = token_sequence(here).ids
    assert token_sequence(there) == token_sequence(here)
    assert token_texts(there, ids, 0, len(ids)) == token_texts(here, ids, 0, len(ids))
    assert [span.inputs for span in there.spans] == [span.inputs for span in here.spans]


def test_a_conversation_too_large_for_one_request_arrives_whole(shared_receiver, journal):
    otel_rollout.init()
    here = otel_rollout.load(journal).get(rollouts.record(rollouts.screenshots, None, turns=12, size=700_000))
    assert send(shared_receiver, here).messages == here.messages


def test_a_model_call_in_another_process_becomes_a_thread(shared_receiver, journal):
    judge = """
        import json, sys, otel_rollout
        otel_rollout.init(backend="otlp")
        with otel_rollout.resume(json.loads(sys.argv[1])):
            otel_rollout.rollout_trace_op(lambda messages: "Right.", kind="llm")([{"role": "user", "content": "Judge"}])
        assert otel_rollout.flush(timeout=120)
    """
    os.environ.update(shared_receiver.env())
    otel_rollout.init(backend="otlp")
    with otel_rollout.rollout_trace_attr(step=1) as rollout:
        rollouts.turn_counter(rollout, None)
        grade = otel_rollout.rollout_trace_op(
            lambda: run_python(judge, json.dumps(otel_rollout.inject())), kind="reward"
        )
        grade()
    assert otel_rollout.flush(timeout=120)
    there = otel_rollout.load(shared_receiver.directory).get(rollout.id)
    assert [thread.kind for thread in there.threads] == ["policy", "judge"]
    assert conversation(there) == conversation(otel_rollout.load(journal).get(rollout.id))


def test_where_the_description_of_the_threads_was_cut_the_root_gives_the_policy(shared_receiver, journal):
    otel_rollout.init()
    here = otel_rollout.load(journal).get(rollouts.record(rollouts.unused_choices, None))
    there = send(shared_receiver, here, OTEL_ROLLOUT_OTLP_MAX_ATTRIBUTE_BYTES="700")
    assert there.messages == here.messages
    assert len(there.turns) == len(here.turns)


def test_a_rollout_that_came_span_by_span_is_passed_on_unchanged(shared_receiver, journal, tmp_path):
    otel_rollout.init()
    here = otel_rollout.load(journal).get(rollouts.record(rollouts.unused_choices, None))
    with Serve(tmp_path / "first") as first:
        for single in split(next(encode_rollout(here, token_ids=False))):
            assert first.post(single.data).ok
    os.environ.update(shared_receiver.env())
    assert cli("sync", "--dir", first.directory, "--to", "otlp").exit_code == 0
    for directory in (first.directory, shared_receiver.directory):
        assert conversation(otel_rollout.load(directory).get(here.id)) == conversation(here)
