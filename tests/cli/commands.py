"""Run the real `epp` command, and see what it leaves behind."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

EPP = str(Path(sys.executable).with_name("epp"))
DEADLINE = 60


async def eventually(condition):
    async with asyncio.timeout(DEADLINE):
        while not (result := condition()):
            await asyncio.sleep(0.05)
    return result


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


class Command:
    def __init__(self, process, log):
        self.process = process
        self._log = log

    @property
    def output(self):
        return self._log.read_text()

    async def says(self, pattern):
        def found():
            running = self.process.poll() is None
            match = re.search(pattern, self.output)
            assert match or running, self.output
            return match

        return await eventually(found)

    def children(self):
        """Process ids by program name."""
        table = subprocess.check_output(["ps", "-A", "-o", "ppid=,pid=,comm="], text=True)
        rows = (line.split(None, 2) for line in table.splitlines())
        return {Path(name).name: int(pid) for up, pid, name in rows if int(up) == self.process.pid}

    async def status(self):
        await eventually(lambda: self.process.poll() is not None)
        assert "Traceback" not in self.output, self.output
        return self.process.returncode

    def interrupt(self):
        """As a terminal's Ctrl-C does, signal the whole process group."""
        os.killpg(self.process.pid, signal.SIGINT)


@asynccontextmanager
async def epp(*arguments):
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory, "output")
        with log.open("w") as output:
            process = subprocess.Popen(
                [EPP, *map(str, arguments)],
                stdout=output,
                stderr=output,
                start_new_session=True,
                env=os.environ | {"TMPDIR": directory},
            )
        try:
            yield Command(process, log)
        finally:
            process.kill()
            process.wait()
