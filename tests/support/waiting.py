import asyncio
import inspect
import os
import shutil
import time

import pytest


async def until(condition, timeout=20, what=None):
    """Poll a function, which may be async, until it gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        assert time.monotonic() < deadline, f"still waiting for {what or _source(condition)}"
        await asyncio.sleep(0.02)


def _source(function):
    try:
        return inspect.getsource(function).strip()
    except (OSError, TypeError):
        return repr(function)


def missing(what):
    """A laptop may lack a server. CI may not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


def program(name):
    return shutil.which(name) or missing(name)
