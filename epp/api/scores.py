"""Scores that can say how they came about."""

from collections.abc import Callable, Iterable, Mapping

Terms = Callable[[int], Mapping[str, float]]
"""From an endpoint's place in the list to the figures behind its score. Names carry the units."""
Reason = Callable[[int, int], str]
"""From the places of the pick and the next best to a sentence on why the first is better."""


class Scores(list[float]):
    """A list of scores with the means to explain them, for `epp explain` and the status page.

    `terms` and `reason` run only when someone looks, which may be minutes later. So have them use
    values saved during scoring, and not the request or an endpoint's live state.
    """

    __slots__ = ("reason", "terms")

    def __init__(self, scores: Iterable[float], terms: Terms, reason: Reason | None = None) -> None:
        super().__init__(scores)
        self.terms = terms
        self.reason = reason
