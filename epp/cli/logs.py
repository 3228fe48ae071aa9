"""Log lines: JSON for a collector, plain text on a terminal."""

import json
import logging
import sys

from .settings import Settings

_NAMED_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "error": logging.ERROR,
    "panic": logging.CRITICAL,
}


def configure(settings: Settings) -> None:
    chosen = settings.zap_log_level.lower() or str(settings.v)
    level = _NAMED_LEVELS.get(chosen) or (logging.DEBUG if int(chosen) >= 4 else logging.INFO)
    handler = logging.StreamHandler()
    handler.setFormatter(
        logging.Formatter("%(levelname)s %(message)s") if sys.stderr.isatty() else _Json()
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("epp").setLevel(level)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "level": record.levelname.lower(),
            "logger": record.name,
            "msg": record.getMessage(),
        }
        if record.exc_info:
            line["stacktrace"] = self.formatException(record.exc_info)
        return json.dumps(line)
