from collections.abc import Callable

from epp.api import Endpoints, ProfileHandler, Request


class SingleProfileHandler(ProfileHandler):
    """Run the only profile."""

    def setup(self) -> None:
        if len(self.host.profiles) > 1:
            raise ValueError("it takes exactly one profile; remove the others or change handler")

    def route(self, request: Request, run: Callable[[str], Endpoints]) -> Endpoints:
        return run(self.host.profiles[0])
