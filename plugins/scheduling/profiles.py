"""What plugins that name a profile share."""

from epp.api import Endpoints, Host, Request, Slot

PREFILL = "prefill"
_prefill_profile = Slot[str]()


def require_profile(host: Host, key: str, name: str) -> None:
    if name not in host.profiles:
        raise ValueError(
            f"{key} is {name}, and there is no such profile; add it to schedulingProfiles, "
            f"or name one of {', '.join(host.profiles)}"
        )


def mark_as_prefill(request: Request, profile: str) -> None:
    """File a profile's picks under the name by which load and caches know a prefill stage."""
    request.picks[PREFILL] = request.picks.pop(profile)
    _prefill_profile.set(request, profile)


def picks_of(request: Request, profile: str) -> Endpoints:
    """Empty if the profile did not run."""
    return request.picks.get(PREFILL if profile == _prefill_profile.get(request) else profile, ())
