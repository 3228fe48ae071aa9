"""Guesses the length of an answer from what its request asks for."""

from epp import api

EXPECTED_OUTPUT = api.Key[int]("expected output tokens", "outlen-bucket")
"""Empty for a request that gives no sign of its answer's length."""
SHORT_TOKENS, LONG_TOKENS = 100, 4096
SHORT_UNDER, LONG_FROM = 500, 2000  # as limits on the output
LONG_THINKING_BUDGET = 4000

_THINKING = "chat_template_kwargs.enable_thinking"
_THINKING_TYPE = "chat_template_kwargs.thinking.type"
_BUDGETS = "chat_template_kwargs.thinking_budget", "chat_template_kwargs.reasoning_budget"
_EFFORT = "reasoning.effort"
_FIRST_TOOL = "tools.0.type", "tools.0.function.name"
_TOOL_CHOICE = "tool_choice", "tool_choice.type"
_CONTINUES = "continue_final_message"
_FORCING_CHOICES = ("required", "function", "any", "tool")


class OutputLengthBucket(api.Plugin):
    """Have inflight-load-producer expect long answers of reasoning, and short ones of tools."""

    _if_unread = "declare an inflight-load-producer with addEstimatedOutputTokens: true"
    body_fields = (
        _THINKING,
        _THINKING_TYPE,
        *_BUDGETS,
        _EFFORT,
        *_FIRST_TOOL,
        *_TOOL_CHOICE,
        _CONTINUES,
    )

    def setup(self) -> None:
        self._expected = self.host.writes(EXPECTED_OUTPUT)

    def on_request(self, request: api.Request) -> None:
        limit = request.max_output_tokens or LONG_FROM
        if _thinks(request):
            if limit >= LONG_FROM:
                self._expected.set(request, LONG_TOKENS)
        elif limit < SHORT_UNDER or _calls_a_tool(request) or request.fields.get(_CONTINUES):
            self._expected.set(request, SHORT_TOKENS)


def _thinks(request: api.Request) -> bool:
    field = request.fields.get
    if request.path.endswith("responses"):
        return field(_EFFORT) not in (None, "", "none")
    if request.path.endswith("messages"):
        return False
    if isinstance(enabled := field(_THINKING), bool):
        return enabled
    if field(_THINKING_TYPE) in ("enabled", "disabled"):
        return field(_THINKING_TYPE) == "enabled"
    budgets = (budget for budget in map(field, _BUDGETS) if isinstance(budget, int | float))
    return next(budgets, 0) > LONG_THINKING_BUDGET


def _calls_a_tool(request: api.Request) -> bool:
    choice = next(filter(None, map(request.fields.get, _TOOL_CHOICE)), None)
    if choice in _FORCING_CHOICES:
        return True
    # A Messages request that only offers tools may well think first.
    may_think = request.path.endswith("messages")
    return not may_think and choice != "none" and any(map(request.fields.get, _FIRST_TOOL))
