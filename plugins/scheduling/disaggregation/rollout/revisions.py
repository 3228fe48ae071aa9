"""Each revision's share of the requests, and the draw among them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from math import log

from xxhash import xxh3_64_intdigest

from epp.api import Pod

from .params import Gating


def shares_of(pods: Iterable[Pod], gating: Gating) -> dict[str, float]:
    """For every revision that has a pod. One that lacks a ready pod of some role has 0."""
    ready = defaultdict[str, Counter[str]](Counter)
    for pod in pods:
        if revision := pod.labels.get(gating.revision_label_key):
            ready[revision][pod.labels.get(gating.role_label_key, "")] += pod.ready
    roles = gating.required_roles
    covered = {name: counts for name, counts in ready.items() if all(counts[r] for r in roles)}
    if gating.mode == "max-role":
        roles = [max(roles, key=lambda role: sum(counts[role] for counts in covered.values()))]
    weights = {name: sum(counts[role] for role in roles) for name, counts in covered.items()}
    total = sum(weights.values()) or 1
    return {name: weights.get(name, 0) / total for name in ready}


def draw(shares: Mapping[str, float], lot: str) -> str:
    """A revision, with a chance in proportion to its share, by rendezvous hashing.

    The lot is any text, such as a request's id. The same lot draws the same revision in every
    replica, with no store between them. When the shares change, few lots change sides.
    """

    def rank(revision: str) -> float:
        hashed = xxh3_64_intdigest(f"{revision} {lot}".encode(errors="surrogatepass"))
        return log((hashed + 1) / 2**64) / shares[revision]

    return max(shares, key=rank)
