"""Settings from EPP_* variables and from flags, in the syntax of Go's pflag.

The parser is our own because argparse reads a single dash, `--flag=false` and `-v4` in other ways,
and the Go picker's manifests must mean the same here.
"""

import json
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from inspect import cleandoc
from typing import Annotated, Any, ClassVar, Self, get_origin

from pydantic import TypeAdapter, ValidationError, model_validator
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, SettingsConfigDict

from epp.base.usage import UsageError, flag
from epp.files.validation import closest, describe

# The flag --json hides a deprecated method of pydantic's, which nothing calls.
warnings.filterwarnings("ignore", 'Field name "json" in ')

# Kubernetes sets EPP_METRICS_PORT=tcp://... in every pod beside a Service called epp-metrics.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")


class Flags(BaseSettings):
    """A command's settings, read from its arguments and the environment.

    `pool_name` is `--pool-name` and `EPP_POOL_NAME`. A subclass's docstring heads its help.
    """

    model_config = SettingsConfigDict(
        env_prefix="EPP_",
        env_ignore_empty=True,
        enable_decoding=False,
        validate_default=False,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
    )
    arguments_field: ClassVar[str] = ""
    """The list that takes whatever is not a flag. Without one, that is an error."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, values: dict[str, Any]) -> dict[str, Any]:
        kept = {}
        for name, value in values.items():
            if isinstance(value, str) and name.endswith("port") and _SERVICE_LINK.match(value):
                continue
            if isinstance(value, str) and _is_list(cls.model_fields[name]):
                value = [item.strip() for item in value.split(",") if item.strip()]
            kept[name] = value
        return kept

    @classmethod
    def parse(cls, argv: Sequence[str], command: str = "epp") -> Self:
        given: dict[str, Any] = {}
        for name, value in cls._pairs(iter(argv), command):
            if name == cls.arguments_field:
                given.setdefault(name, []).append(value)
            elif _is_list(cls.model_fields[name]) and name in given:
                given[name] += f",{value}"
            elif not value and cls.model_fields[name].default is None:
                given[name] = None  # an empty value undoes an earlier flag or a variable
            else:
                given[name] = value
        try:
            return cls(**given)
        except ValidationError as failure:
            problems = []
            for error in failure.errors():
                name = str(error["loc"][0]) if error["loc"] else ""
                where = flag(name) if name in given else f"EPP_{name.upper()}"
                problems.append(f"{where}: {describe(error)}" if name else describe(error))
            raise UsageError("\n".join(problems)) from None

    @classmethod
    def _pairs(cls, words: Iterator[str], command: str) -> Iterator[tuple[str, str]]:
        flags_ended = False
        for word in words:
            if word == "--" and not flags_ended:
                flags_ended = True
                continue
            if flags_ended or not word.startswith("-") or word == "-":
                if not cls.arguments_field:
                    raise UsageError(f"unexpected argument {word}; see {command} --help")
                yield cls.arguments_field, word
                continue
            spelled, equals, value = word.lstrip("-").partition("=")
            if spelled in ("h", "help"):
                print(cls.help(command))
                raise SystemExit(0)
            if short := re.fullmatch(r"v(\d+)", spelled):
                spelled, equals, value = "v", "=", short[1]
            name = spelled.replace("-", "_")
            if name not in cls.model_fields or name == cls.arguments_field:
                close = closest(name, cls.model_fields.keys() - {cls.arguments_field})
                hint = f"; did you mean {flag(close)}?" if close else ""
                raise UsageError(f"unknown flag --{spelled}{hint} (see {command} --help)")
            if not equals:
                # As in Go, a boolean never takes the next word.
                boolean = cls.model_fields[name].annotation in (bool, bool | None)
                if (following := "true" if boolean else next(words, None)) is None:
                    raise UsageError(f"{flag(name)} needs a value")
                value = following
            yield name, value

    @classmethod
    def help(cls, command: str) -> str:
        """Flags without a description are old ones, which are accepted and not advertised."""
        lines = [f"Usage: {command} [flags]", "", cleandoc(cls.__doc__ or ""), "", "Flags:"]
        for name, field in cls.model_fields.items():
            if field.description and name != cls.arguments_field:
                default = format_default(field)
                lines.append(f"  {flag(name)}{f' (default {default})' if default else ''}")
                text = " ".join(field.description.split())
                lines += textwrap.wrap(text, 96, initial_indent=" " * 6, subsequent_indent=" " * 6)
        if lines[-1] == "Flags:":
            return "\n".join(lines[:-2]).replace(" [flags]", "", 1)
        lines += ["", "Each flag is also a variable: --some-flag is EPP_SOME_FLAG."]
        return "\n".join(lines)


def _is_list(field: FieldInfo) -> bool:
    return get_origin(field.annotation) is list


def format_default(field: FieldInfo) -> str:
    """A setting's default as a user would write it. Empty if it has none worth showing."""
    default = None if field.is_required() else field.get_default(call_default_factory=True)
    if default in (None, "", [], {}):
        return ""
    # The adapter knows, for one, that a duration is written with its unit.
    annotated: Any = Annotated[field.annotation, *field.metadata, None]
    value = TypeAdapter(annotated).dump_python(
        default, mode="json", by_alias=True, exclude_none=True
    )
    return value if isinstance(value, str) else json.dumps(value)
