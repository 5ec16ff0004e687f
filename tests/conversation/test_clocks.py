"""Model calls that were recorded by servers whose clocks differ."""

import itertools

import pytest

import otel_rollout
from otel_rollout.trajectory.build import build_trajectory
from otel_rollout.trajectory.model import Span
from otel_rollout.trajectory.templates import without_markup
from otel_rollout.trajectory.tree import SpanTree
from tests.conversation.calls import ask, assistant, kinds, rollout, system, user
from tests.conversation.episodes import reply, request

TASK = [system("You explore."), user("Find the key.")]
OPENING = ["You explore.", "Find the key."]
ROOMS = ["A hall.", "A locked door.", "The cellar."]


@pytest.fixture(params=["chat", "chatml"])
def call(request):
    return lambda *arguments, **options: _call(request.param, *arguments, **options)


def _call(form, history, text, prefill="", is_cut=False):
    return request(form, history, prefill), reply(form, [text], is_cut)


def messages(built):
    return list(map(without_markup, built.messages))


def texts(built):
    return [message["content"] for message in messages(built)]


def in_every_order(calls, is_wrapped=False, ending=None):
    """The rollout for each order of the servers' clocks. A wrapper and the environment's steps have the loop's."""
    for starts in itertools.permutations(range(len(calls))):
        spans = [Span("root", None, "rollout", "agent", 0, 999, "ok")]
        for index, (start, (inputs, outputs)) in enumerate(zip(starts, calls, strict=True)):
            parent, now, remote = f"rpc{index}" if is_wrapped else "root", 10 * index + 1, 20 * start + 2
            if is_wrapped:
                spans.append(Span(parent, "root", "rpc", "", now, now + 3, "ok"))
            end = remote + (100 if is_wrapped else 1)
            spans.append(Span(str(index), parent, "generate", "llm", remote, end, "ok", None, inputs, outputs))
            result = ending if index == len(calls) - 1 else None
            spans.append(Span(f"env{index}", "root", "step", "env", now + 4, now + 5, "ok", None, {}, result))
        yield build_trajectory("1", project_name="p", tags={}, group_id=None, fields={}, spans=spans)


def test_the_callers_spans_order_prompts_without_history(call):
    calls = [call([TASK[0], user(room)], f"go {index}") for index, room in enumerate(ROOMS)]
    for built in in_every_order(calls, is_wrapped=True, ending={"observation": "The key.", "terminated": True}):
        assert texts(built) == [OPENING[0], ROOMS[0], "go 0", ROOMS[1], "go 1", ROOMS[2], "go 2", "The key."]


def test_where_nothing_gives_the_order_each_message_still_stands_once(call):
    calls = [call([TASK[0], user(room)], f"go {index}") for index, room in enumerate(ROOMS)]
    for built in in_every_order(calls):
        pairs = zip(messages(built)[1::2], messages(built)[2::2], strict=True)
        found = sorted((said["content"], said["role"], seen["content"], seen["role"]) for seen, said in pairs)
        assert found == [(f"go {index}", "assistant", room, "user") for index, room in enumerate(ROOMS)]


def test_overlapping_windows_give_the_order_where_every_reply_is_the_same(call):
    history, calls = [TASK[1]], []
    for room in [*ROOMS, "Outside."]:
        calls.append(call([TASK[0], *history[-3:]], "north"))
        history += [assistant("north"), user(room)]
    for built in in_every_order(calls):
        assert messages(built) == [TASK[0], *history[:-1]]


def test_resumed_replies_under_a_window_stay_whole(call):
    first, second = (
        [*TASK, assistant(f"I go {way}"), user(room)] for way, room in [("east", "Hall."), ("up", "Roof.")]
    )
    calls = [
        call(TASK, "I go", is_cut=True),
        call(TASK, " east", prefill="I go"),
        call(first, "I go", is_cut=True),
        call(first, " up", prefill="I go"),
        call(second, "Done."),
    ]
    for built in in_every_order(calls):
        assert messages(built) == [*first, *second[2:], assistant("Done.")]
        assert kinds(built) == ["policy"]


@pytest.mark.parametrize("uses", [1, 2])
def test_headers_that_were_made_long_before_their_use_do_not_move_a_call(uses):
    with rollout() as recorded:
        headers = otel_rollout.inject()
        ask(TASK, "east")
        for number in range(uses):
            with otel_rollout.resume(headers):
                ask([user(f"Is this a good plan? {number}")], "no", model="other")
    assert texts(recorded) == [*OPENING, "east"]
    assert [span.call.model for span, _ in SpanTree(recorded.spans).walk()][1:] == [None, *["other"] * uses]
