"""Token ids are decoded in pieces. A secret or a space may lie between two, as when a reply is cut off and resumed."""

import itertools
import json

import pytest

import otel_rollout
from otel_rollout import rollout_trace_attr, rollout_trace_op
from otel_rollout.trajectory.to_otel import span_attributes
from tests.support.recording import only_rollout, rollouts, span_named
from tests.tokens.test_decoding import library, path_of

OWN = "q7Zk29!xTw4 Lm8#Vb3"
KEY = "sk-Zq8madeUpValue71xKmadeUp0123456789abcdefXYZ"
KEY_LINES = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7made+Up/Key1\nVt4Hq9madeUp0Rw7Jd2Xc5Nb8Ls3Pz6Yk1"
WEB_TOKEN = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOi" + "Ix7Mj9M0NTY3ODkw" * 8 + ".Sfl3madeUp7KKF2QT4fwpMeJf36POk6yJV"
SECRETS = {
    "a variable's value": ("It is ", OWN, " for now."),
    "an issued key": ("It is ", KEY, ", and no more."),
    "a value after a name": ('Set api_key = "', "Hx7madeUp3Qr9Tz2Wb5", '" there.'),
    "a bearer's web token": ("Authorization: Bearer ", WEB_TOKEN, ", and no more."),
    "a private key": ("-----BEGIN PRIVATE KEY-----\n", KEY_LINES, "\n-----END PRIVATE KEY-----"),
    "a web token": ("It is ", WEB_TOKEN, ", and no more."),
}
PROMPT = f"<|im_start|>user\n{'Count. ' * 40}<|im_end|>\n<|im_start|>assistant\n"
LEAD, END = "Go on. " * 80, " Go on." * 20 + "<|im_end|>"
WHERE = pytest.mark.parametrize(
    "options", [{}, {"redactor": lambda text: text}], ids=["in the reader", "in the worker"]
)


@pytest.fixture(autouse=True)
def own_secret(monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", OWN)


def start(kind, **options):
    otel_rollout.init(project_name="p", backend="local", token2text=True, tokenizer=path_of(kind), **options)


def ids_of(kind, *texts):
    """The ids of texts that follow one another. SentencePiece would put a space before one that stood alone."""
    skipped = len(library(kind).encode("\n").ids) if kind == "sentencepiece" else 0
    return [library(kind).encode("\n" * bool(skipped) + text).ids[skipped:] for text in texts]


def resume(prompt, replies, observation):
    """One reply that is sampled in several calls, in a loop that returns its tokens."""

    @rollout_trace_op(kind="llm")
    def generate(prompt_ids, number):
        return {"token_ids": replies[number], "finish_reason": "abort" if number + 1 < len(replies) else "stop"}

    @rollout_trace_op(name="loop")
    def loop():
        said = []
        for number in range(len(replies)):
            said = said + generate(prompt + said, number)["token_ids"]
        mask = [1] * len(said) + [0] * len(observation)
        return {"prompt_ids": prompt, "response_ids": said + observation, "response_mask": mask}

    with rollout_trace_attr(step=1):
        loop()


def everything(rollout):
    values = [rollout.messages, span_attributes(rollout), [span.text for span in rollout.spans]]
    return json.dumps(values, ensure_ascii=False)


@WHERE
@pytest.mark.parametrize("kind", ["real", "sentencepiece"])
@pytest.mark.parametrize(("before", "secret", "after"), SECRETS.values(), ids=SECRETS)
def test_wherever_a_reply_is_cut_the_end_of_its_secret_is_shown_nowhere(kind, options, before, secret, after):
    start(kind, **options)
    cuts = range(0, len(secret) - 5, len(secret) // 12)
    for cut in cuts:
        texts = (
            PROMPT,
            LEAD + before + secret[:cut],
            secret[cut:] + after + END,
            "\n<|im_start|>user\nGood.<|im_end|>",
        )
        prompt, first, second, observation = ids_of(kind, *texts)
        resume(prompt, [first, second], observation)
    assert len(rollouts()) == len(cuts)
    for rollout in rollouts():
        assert secret[-5:] not in everything(rollout)
        (thread,) = rollout.threads
        _, said, last = (message["content"] for message in thread.messages)
        assert last == "Good."
        assert said.startswith(LEAD + before)
        assert said.endswith("[REDACTED]" + after + END)


@WHERE
def test_a_secret_that_takes_many_calls_is_taken_out(options):
    start("real", **options)
    prompt, *replies = ids_of("real", PROMPT, LEAD, *(KEY[at : at + 4] for at in range(0, len(KEY), 4)), END)
    resume(prompt, replies, [])
    rollout = only_rollout()
    assert rollout.messages[1]["content"].startswith(LEAD + KEY[:4])
    assert not any(KEY[at : at + 4] in everything(rollout) for at in range(24, len(KEY) - 4, 4))
    assert span_named(rollout, "loop").outputs["response_text"] == LEAD + "[REDACTED]" + END


def test_a_private_key_that_is_cut_twice_is_taken_out():
    start("real")
    before, secret, after = SECRETS["a private key"]
    prompt, *replies = ids_of("real", PROMPT, before + secret[:30], secret[30:50], secret[50:] + after + END)
    resume(prompt, replies, [])
    assert only_rollout().messages[1]["content"] == before + "[REDACTED]" * 3 + after + END


@WHERE
@pytest.mark.parametrize(
    ("shared", "rest", "clean"),
    [
        ('api_key = "', 'x7madeUp3Qr9Tz2Wb5"', 'api_key = "[REDACTED]"'),
        ("postgres://bob:Hx7madeUp3Qr9Tz2Wb", "@db/x", "postgres://bob:[REDACTED]@db/x"),
        ("Bearer " + WEB_TOKEN[:40], WEB_TOKEN[40:], "Bearer [REDACTED]"),
    ],
)
def test_prompts_that_part_within_a_secret_keep_neither(options, shared, rest, clean):
    start("real", **options)
    generate = rollout_trace_op(kind="llm")(lambda prompt_ids: {"token_ids": [30]})
    with rollout_trace_attr(step=1):
        for letter in "HKQ":
            generate(list(itertools.chain(*ids_of("real", LEAD + shared, letter + rest))))
    assert [span.text.prompt for span in only_rollout().spans[1:]] == [LEAD + clean] * 3


@WHERE
def test_every_choice_loses_a_secret_that_its_prompt_named(options):
    start("real", **options)
    prompt, *replies = ids_of("real", PROMPT + 'api_key = "', "Hx7madeUp3Qr9Tz2Wb5", 'Kp2madeUp8Ds4Fg6Jn1" too')
    generate = rollout_trace_op(kind="llm")(lambda prompt_ids, n: [{"token_ids": reply} for reply in replies])
    with rollout_trace_attr(step=1):
        generate(prompt, 2)
    said = [thread.messages[-1]["content"] for thread in only_rollout().threads]
    assert said == ['api_key = "[REDACTED]', 'api_key = "[REDACTED]" too']


@WHERE
def test_without_the_patterns_only_a_variable_s_value_goes(options):
    start("real", redact_patterns=False, **options)
    prompt, *replies = ids_of("real", PROMPT, KEY[:9], f"{KEY[9:]} {OWN[:9]}", OWN[9:] + END)
    resume(prompt, replies, [])
    assert only_rollout().messages[1]["content"] == f"{KEY} {OWN[:9]}[REDACTED]{END}"


@WHERE
@pytest.mark.parametrize("kind", ["real", "sentencepiece"])
@pytest.mark.parametrize("prefill", ["", "I think:"])
@pytest.mark.parametrize("calls", [1, 2, 5])
def test_a_reply_keeps_the_spaces_at_which_it_was_resumed(kind, options, prefill, calls):
    start(kind, **options)
    words = [" Yes" if prefill else "Yes", " it", " is", "  fi", "ve"][:calls]
    prompt, *replies = ids_of(kind, PROMPT + prefill, *words)
    resume(prompt, replies, [])
    (thread,) = only_rollout().threads
    assert [message["content"] for message in thread.messages[1:]] == [prefill + "".join(words)]


@WHERE
def test_a_secret_that_is_cut_at_its_own_space_leaves_one_conversation(options):
    start("sentencepiece", **options)
    head, tail = OWN.split()
    prompt, *replies = ids_of("sentencepiece", PROMPT, f"It is {head}", f" {tail} for", " now.")
    resume(prompt, replies, [])
    (thread,) = only_rollout().threads
    assert thread.messages[-1]["content"] == f"It is {head} [REDACTED] for now."


@WHERE
@pytest.mark.parametrize("kind", ["real", "sentencepiece"])
def test_a_reply_to_plain_text_is_one_message_when_it_is_resumed(kind, options):
    start(kind, **options)
    prompt, *replies = ids_of(kind, "Once upon", " a", " time", " there")
    resume(prompt, replies, [])
    assert [message["content"] for message in only_rollout().messages] == ["Once upon", " a time there"]


@WHERE
@pytest.mark.parametrize("given", ["a loop's result", "messages"])
def test_a_reply_keeps_the_space_after_its_prefill(options, given):
    start("sentencepiece", **options)
    prompt, reply = ids_of("sentencepiece", PROMPT + "I think:", " Yes")
    messages = [{"role": "user", "content": "Is it?"}, {"role": "assistant", "content": "I think:"}]
    result = {"prompt_ids": prompt, "response_ids": reply}
    with rollout_trace_attr(step=1):
        if given == "messages":
            rollout_trace_op(lambda **request: result, kind="llm")(messages=messages, continue_final_message=True)
        else:
            rollout_trace_op(lambda: result, kind="agent")()
    assert only_rollout().messages[-1]["content"] == "I think: Yes"


def test_a_word_that_follows_a_whole_secret_stays():
    start("real")
    prompt, *replies = ids_of("real", PROMPT, f"It is {KEY}", "Then" + END)
    resume(prompt, replies, [])
    assert "It is [REDACTED]" in (said := only_rollout().messages[1]["content"])
    assert said.endswith("Then" + END)
