"""Every attribute name and enumerated value of the span contract."""

from typing import Final

SCOPE: Final = "otel_rollout"

STEP: Final = "step"
SAMPLE_INDEX: Final = "sample_index"
ROLLOUT_N: Final = "rollout_n"
VALIDATE: Final = "validate"
EXPERIMENT_NAME: Final = "experiment_name"
TAGS: Final = (STEP, SAMPLE_INDEX, ROLLOUT_N, VALIDATE, EXPERIMENT_NAME)

PREFIX: Final = "rollout."
PROJECT_NAME: Final = "rollout.project_name"
GROUP_ID: Final = "rollout.group_id"
KIND: Final = "rollout.kind"
OUTCOME: Final = "rollout.outcome"
INPUTS: Final = "rollout.inputs"
OUTPUTS: Final = "rollout.outputs"
REWARD_PART_PREFIX: Final = "rollout.rewards."
JSON_FIELDS: Final = "rollout.json_fields"
SPAN_COUNT: Final = "rollout.span_count"
ANNOTATION: Final = "rollout.annotation"
CLOSED_EARLY: Final = "rollout.closed_early"
HANDOVER: Final = "rollout.handover_ns"
CONTEXT: Final = "rollout.context"
REASON: Final = "rollout.outcome_reason"
FIELD_NAMES: Final = "rollout.field_names"
THREADS: Final = "rollout.threads"
VOCABULARY: Final = "rollout.vocabulary"

# The GenAI conventions are still in development and their constants move between packages, so we spell them.
OPERATION_NAME: Final = "gen_ai.operation.name"
REQUEST_PREFIX: Final = "gen_ai.request."
REQUEST_MODEL: Final = "gen_ai.request.model"
INPUT_MESSAGES: Final = "gen_ai.input.messages"
OUTPUT_MESSAGES: Final = "gen_ai.output.messages"
SYSTEM_INSTRUCTIONS: Final = "gen_ai.system_instructions"
INPUT_TOKENS: Final = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS: Final = "gen_ai.usage.output_tokens"
FINISH_REASONS: Final = "gen_ai.response.finish_reasons"
TOOL_NAME: Final = "gen_ai.tool.name"
TOOL_CALL_ID: Final = "gen_ai.tool.call.id"
TOOL_ARGUMENTS: Final = "gen_ai.tool.call.arguments"
TOOL_RESULT: Final = "gen_ai.tool.call.result"
ERROR_TYPE: Final = "error.type"

AGENT: Final = "agent"
LLM: Final = "llm"
TOOL: Final = "tool"
ENV: Final = "env"
REWARD_KIND: Final = "reward"
FUNCTION: Final = "function"
KINDS: Final = (AGENT, LLM, TOOL, ENV, REWARD_KIND, FUNCTION)

OK: Final = "ok"
ERROR: Final = "error"
CANCELLED: Final = "cancelled"
REJECTED: Final = "rejected"
RUNNING: Final = "running"
INTERRUPTED: Final = "interrupted"
FINAL_OUTCOMES: Final = (OK, ERROR, CANCELLED, REJECTED)
FAILED_OUTCOMES: Final = (ERROR, CANCELLED, INTERRUPTED)
OUTCOMES: Final = (*FINAL_OUTCOMES, RUNNING, INTERRUPTED)

REDACTED: Final = "[REDACTED]"
MARK_PREFIX: Final = "[otel_rollout: "


def mark(reason: str) -> str:
    """The text that stands where part of a value was left out."""
    return f"{MARK_PREFIX}{reason}]"


def root_span_id(trace_id: int) -> int:
    """Derived, so that an annotation can name its parent from the rollout's id alone."""
    return trace_id & 0xFFFF_FFFF_FFFF_FFFF or 1
