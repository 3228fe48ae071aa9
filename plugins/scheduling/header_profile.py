from collections.abc import Callable

from pydantic import Field

from epp.api import Endpoints, Params, ProfileHandler, Rejected, Request

_HEADER, _OLD_HEADER = "x-llm-d-epp-profile", "epp-profile"


class HeaderProfileParams(Params):
    """The parameters of header-profile-handler."""

    header_name: str = Field(default=_HEADER, min_length=1)
    """The request header that names the profile. After this default, epp-profile is read."""
    default_profile: str = "decode"
    """The profile for a request without it."""


class HeaderProfileHandler(ProfileHandler):
    """Run the profile that a request header names."""

    params: HeaderProfileParams

    def route(self, request: Request, run: Callable[[str], Endpoints]) -> Endpoints:
        profiles, header = self.host.profiles, self.params.header_name.lower()
        if len(profiles) == 1:
            return run(profiles[0])
        name = request.headers.get(header, "").strip()
        if not name and header == _HEADER:
            name = request.headers.get(_OLD_HEADER, "").strip()
        name = name or self.params.default_profile
        if name not in profiles:
            raise Rejected(429, f"no such profile; set {header} to one of {', '.join(profiles)}")
        return run(name)
