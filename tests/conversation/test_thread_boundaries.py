"""Calls that look like the policy's next turn and are not, and the other way round."""

import pytest

from tests.conversation.calls import assistant, ids, kinds, rollout, system, texts, traced, user
from tests.conversation.episodes import chatml

TASK = [system("You explore."), user("Find the key.")]
OPENING = ["You explore.", "Find the key."]


@pytest.fixture(params=["messages", "ids"])
def ask(request):
    def as_messages(history, text, prefill="", finish_reason="stop", **arguments):
        choice = {"message": assistant(text), "finish_reason": finish_reason}
        traced({"choices": [choice]}, messages=[*history, assistant(prefill)] if prefill else history, **arguments)
        return assistant(prefill + text)

    def as_ids(history, text, prefill="", finish_reason="stop", **arguments):
        prompt_ids = ids(chatml(history, prefill))
        traced({"token_ids": ids(text), "finish_reason": finish_reason}, prompt_ids=prompt_ids, **arguments)
        return assistant(prefill + text)

    return as_messages if request.param == "messages" else as_ids


def test_a_summary_after_the_task_keeps_the_turns_before_it(ask):
    with rollout() as recorded:
        ask([*TASK, ask(TASK, "east"), user("A chest.")], "open")
        history = [*TASK, user("Progress: one chest.")]
        ask([*history, ask(history, "west"), user("A door.")], "leave")
    assert texts(recorded) == [*OPENING, "east", "A chest.", "open", "Progress: one chest.", "west", "A door.", "leave"]
    assert kinds(recorded) == ["policy"]


@pytest.mark.parametrize(("seen", "acts"), [("abc", False), ("aba", False), ("aaa", True)])
def test_the_task_and_only_the_current_observation_are_one_thread(ask, seen, acts):
    with rollout() as recorded:
        ask(TASK, "go 0")
        for number, room in enumerate(seen, 1):
            if acts:
                traced(None, name="step", kind="env")
            ask([*TASK, user(room)], f"go {number}")
    assert texts(recorded) == [*OPENING, "go 0", seen[0], "go 1", seen[1], "go 2", seen[2], "go 3"]


@pytest.mark.parametrize(
    ("keeps_history", "question", "name"),
    [
        (True, "The reference answer is west. Was that right?", "generate"),
        (True, "Grade the moves above. The key lies west.", "ask_model"),
        (False, "Is north the same as west?", "generate"),
    ],
)
def test_a_judge_on_the_policys_own_model_stays_out(ask, keeps_history, question, name):
    with rollout() as recorded:
        history = [*TASK, ask(TASK, "east"), user("A chest.")]
        history.append(ask(history, "open"))
        ask([*(history if keeps_history else TASK[:1]), user(question)], "no", name=name)
    assert len(recorded.turns) == 2
    assert texts(recorded) == [*OPENING, "east", "A chest.", "open"]
    assert texts(recorded.threads[1])[-2:] == [question, "no"]


def test_feedback_that_speaks_of_a_grader_is_the_policys(ask):
    with rollout() as recorded:
        ask([*TASK, ask(TASK, "east"), user("The grader says: wrong.")], "west")
    assert kinds(recorded) == ["policy"]


def test_an_unrelated_call_before_the_conversation_stays_out(ask):
    with rollout() as recorded:
        ask([user("Write a title for this quest.")], "The Lost Way")
        ask([TASK[1], ask(TASK[1:], "east"), user("A chest.")], "open")
    assert texts(recorded) == ["Find the key.", "east", "A chest.", "open"]


def test_an_op_that_replies_to_a_user_is_no_simulated_user(ask):
    with rollout() as recorded:
        ask(TASK, "east", name="reply_to_user", model="small")
        ask([user("Is north the same as west?")], "no", model="big")
    assert texts(recorded) == [*OPENING, "east"]


@pytest.mark.parametrize("rest", ["", " east."])
def test_a_resumed_reply_that_is_aborted_before_its_first_token_loses_nothing(ask, rest):
    with rollout() as recorded:
        ask(TASK, "I go", finish_reason="abort")
        ask(TASK, "", prefill="I go", finish_reason="abort")
        if rest:
            ask(TASK, rest, prefill="I go")
    assert texts(recorded) == [*OPENING, "I go" + rest]
    assert kinds(recorded) == ["policy"]


def test_an_aborted_reply_that_is_sampled_anew_is_discarded(ask):
    with rollout() as recorded:
        history = [*TASK, ask(TASK, "go east"), user("A hall.")]
        ask(history, "go", finish_reason="abort")
        ask(history, "go down")
    assert texts(recorded) == [*OPENING, "go east", "A hall.", "go down"]
    assert kinds(recorded) == ["policy", "discarded"]


def test_a_continuation_that_begins_like_its_prefill_keeps_both(ask):
    with rollout() as recorded:
        ask(TASK, "1", finish_reason="abort")
        ask(TASK, "1 is eleven.", prefill="1")
    assert texts(recorded) == [*OPENING, "11 is eleven."]


def test_a_prefill_that_is_echoed_on_request_stands_once():
    with rollout() as recorded:
        traced({"choices": [{"message": assistant("I go east.")}]}, messages=[*TASK, assistant("I go")], echo=True)
    assert texts(recorded) == [*OPENING, "I go east."]


def play(ask, prompts):
    for number, prompt in enumerate(prompts):
        ask(prompt, f"go {number}")
        traced(None, name="step", kind="env")


def test_a_window_of_one_message_may_drop_the_system_prompt(ask):
    with rollout() as recorded:
        play(ask, [TASK, [user("A hall.")], [user("A chest.")]])
        verdict = ask([user("Is 2 the correct answer?")], "no")
    assert texts(recorded) == [*OPENING, "go 0", "A hall.", "go 1", "A chest.", "go 2"]
    assert recorded.threads[1].messages[-1] == verdict


def test_a_call_without_the_system_prompt_stays_out_if_the_loop_does_not_act_on_it(ask):
    with rollout() as recorded:
        play(ask, [TASK])
        ask([user("Is north the same as west?")], "no")
    assert texts(recorded) == [*OPENING, "go 0"]


@pytest.mark.parametrize(
    ("last", "is_judge"),
    [("A school: your grade is B.", False), ("Grade the move go 1.", True), ("Grade it. The answer is west.", True)],
)
def test_a_last_observation_may_speak_of_a_grade(ask, last, is_judge):
    with rollout() as recorded:
        play(ask, [[TASK[0], user(seen)] for seen in ("A hall.", "A cell.")])
        ask([TASK[0], user(last)], "leave")
    assert texts(recorded)[5:] == ([] if is_judge else [last, "leave"])
    assert kinds(recorded) == ["policy"] + ["judge"] * is_judge


@pytest.mark.parametrize("form", [str, ids])
def test_a_batch_of_completions_gives_its_first_prompt_and_only_the_replies_to_that(form):
    choices = [{"index": index, "text": text} for index, text in enumerate(["Lima", "Cusco", "Oslo", "Bergen"])]
    with rollout() as recorded:
        traced({"choices": choices}, prompt=[form("Peru:"), form("Norway:")], n=2)
    assert [texts(thread) for thread in recorded.threads] == [["Peru:", "Lima"], ["Peru:", "Cusco"]]


@pytest.mark.parametrize(
    ("instructions", "judges_each_turn"), [("Rate this dialogue. The solution: west.", False), ("West is right.", True)]
)
def test_a_judge_that_gets_the_history_under_its_own_system_prompt_stays_out(ask, instructions, judges_each_turn):
    with rollout() as recorded:
        history = [*TASK, ask(TASK, "east")]
        if judges_each_turn:
            ask([system(instructions), *history[1:], user("Well?")], "no")
        history += [user("A chest."), ask([*history, user("A chest.")], "open")]
        ask([system(instructions), *history[1:], user("Well?")], "no")
    assert texts(recorded) == [*OPENING, "east", "A chest.", "open"]
    assert len(recorded.threads) == 2 + judges_each_turn
