"""The parser for bodies that are none of our business."""

from epp.api import Parser, Request


class PassthroughParser(Parser):
    """Take any path and read nothing, so the request is routed by load."""

    def parse(self, request: Request) -> None:
        """The model and the prompts stay empty."""
