"""Telling the proxy what a request cost, for its rate limits and its access log."""

from math import isfinite

import cel
from pydantic import Field

from epp.api import Notices, Params, Plugin, Request, Response, Usage

_MAX_SOURCE = 1000  # characters
_SAMPLE = Usage(input_tokens=113, output_tokens=47, cached_tokens=29)
_WARN_EVERY_SECONDS = 300


class AttributeKey(Params):
    """A place in the proxy's dynamic metadata."""

    namespace: str = ""
    """The default is envoy.lb. Envoy must list it under receiving_namespaces."""
    name: str = Field(min_length=1)
    """The key in that namespace."""


class Attribute(Params):
    """One number to report."""

    key: AttributeKey
    """Where it goes."""
    expression: str = Field(min_length=1, max_length=_MAX_SOURCE)
    """CEL over `usage` that gives the number. It is cut to a whole one."""
    condition: str = Field(default="", max_length=_MAX_SOURCE)
    """CEL over `usage`. If given, the number is reported only when this is true."""


class ReporterParams(Params):
    """The parameters of request-attribute-reporter."""

    attributes: list[Attribute] = Field(min_length=1)
    """The numbers to report."""


class _Formula:
    """An attribute, compiled."""

    def __init__(self, attribute: Attribute) -> None:
        self.namespace = attribute.key.namespace or "envoy.lb"
        self.name = attribute.key.name
        self._condition = cel.compile(attribute.condition or "true")
        self._expression = cel.compile(attribute.expression)

    def value(self, usage: Usage) -> int:
        """0 if the condition is false. Raises ValueError if there is no telling."""
        variables: dict[str, object] = {"usage": _as_openai(usage)}
        holds = _run(self._condition, variables)
        if not isinstance(holds, bool):
            raise ValueError(f"its condition gives {holds!r}; make it true or false")
        value = _run(self._expression, variables) if holds else 0
        if isinstance(value, bool) or not isinstance(value, int | float) or not isfinite(value):
            raise ValueError(f"its expression gives {value!r}; make it a number")
        return int(value)


class RequestAttributeReporter(Plugin):
    """Put a number made from the response's token counts in the proxy's dynamic metadata."""

    params: ReporterParams

    def setup(self) -> None:
        self._formulas = [_Formula(attribute) for attribute in self.params.attributes]
        self._notices = Notices(self.host.log, self.host.now)
        # The library checks only syntax. A trial finds wrong names and types before traffic does.
        for formula in self._formulas:
            try:
                formula.value(_SAMPLE)
            except ValueError as error:
                self.host.log.warning("%s will not report %s: %s", self.name, formula.name, error)

    def on_routed(self, request: Request, response: Response) -> None:
        response.observe = True

    def on_done(self, request: Request, response: Response) -> None:
        for formula in self._formulas:
            try:
                value = formula.value(response.usage)
            except ValueError as error:
                text = f"{self.name} did not report {formula.name}: {error}"
                self._notices.say_every(_WARN_EVERY_SECONDS, formula.name, text)
                continue
            if value not in (0, -1):  # to the Go picker, both mean "nothing"
                response.set_metadata.setdefault(formula.namespace, {})[formula.name] = value


def _run(program: cel.Program, variables: dict[str, object]) -> object:
    try:
        return program.execute(variables)
    except KeyError as error:
        raise ValueError(f"there is no field {error}; correct it, or test it with has()") from None
    except Exception as error:  # the library raises a different type for each kind of mistake
        raise ValueError(str(error)) from None


def _as_openai(usage: Usage) -> dict[str, object]:
    """Under OpenAI's names, whatever the API. The counts are doubles, as in the Go picker."""
    prompt, completion = float(usage.input_tokens or 0), float(usage.output_tokens or 0)
    record: dict[str, object] = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
    if usage.cached_tokens is not None:
        record["prompt_tokens_details"] = {"cached_tokens": float(usage.cached_tokens)}
    return record
