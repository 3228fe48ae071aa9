"""Translates every old type, key, gate and flag, so that all else knows only today's.

A step edits the draft and warns once for each thing it changes. To add a spelling, add a row to a
table in `types`, `parameters` or `sections`, or a step below.
"""

from collections.abc import Mapping
from typing import Any

from epp.files.validation import Report

from . import (
    counterparts,
    disaggregation,
    flags,
    gates,
    parameters,
    precise,
    prefix,
    sections,
    thunder,
    types,
)
from .config import OldConfig

_STEPS = (
    sections.move,
    types.drop,
    counterparts.upgrade,
    disaggregation.upgrade,
    types.rename,
    parameters.drop_sidecar,
    parameters.move_session_header,
    parameters.rename_cache_size,
    parameters.drop_ignored,
    parameters.keep_old_defaults,
    precise.upgrade,
    prefix.upgrade,
    thunder.upgrade,
)


def upgrade(report: Report, old_version: bool, old_flags: Mapping[str, Any]) -> Any:
    """The report's document in today's spelling. The document itself is not changed."""
    config = OldConfig(report, old_version)
    gates.normalise(config, old_flags.get(gates.GATES_FLAG, ()))
    for step in _STEPS:
        step(config)
    flags.seed(config, old_flags)
    return config.root.finish(report)
