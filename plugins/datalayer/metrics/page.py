"""Reads a few metrics from a Prometheus text page without looking at the rest.

A metric's lines stand together and hardly move between scrapes, so each is sought where it was.
"""

import re
from math import nan

Labels = dict[str, str]
Sample = tuple[Labels, float]

MAX_SERIES = 10_000  # of one metric
_DRIFT = 256  # how far before its last place a metric is sought
_LABEL = re.compile(r'[\s{,]*([^\s{,="]+)\s*=\s*"([^"\\]*(?:\\.[^"\\]*)*)"')
_ESCAPE = re.compile(r'\\([\\"n])')


class Family:
    """One metric on one endpoint's page. It takes the first of `names` that the page has."""

    def __init__(self, *names: str) -> None:
        self.samples: list[Sample] = []
        self._names = [name.encode() for name in names]
        self._name = b""
        self._text = b""  # its lines, each with a newline before it and the last with one after
        self._opening = b""  # how that text starts, if the page has it in one piece
        self._at = 0
        self._lines: list[bytes] = []
        self._series: list[bytes] = []  # each line's labels, as written

    def update(self, page: bytes, thorough: bool) -> bool:
        """Read the page, and say whether the samples changed.

        Only a thorough read notices a metric that has appeared, or lines far from the others.
        """
        if not thorough and not self._text:
            return False
        text = (not thorough and self._nearby(page)) or self._search(page)
        if text == self._text:
            return False
        self._text = text
        self._parse()
        return True

    def _nearby(self, page: bytes) -> bytes:
        if not self._opening:
            return b""
        at = page.find(self._opening, max(0, self._at - _DRIFT))
        if at < 0 or page.startswith(self._name, page.rfind(b"\n", 0, at) + 1):
            return b""
        self._at = at
        text = self._text
        if page.startswith(text, at) and not page.startswith(self._name, at + len(text)):
            return text
        end = at
        for _ in range(MAX_SERIES):
            end = page.find(b"\n", end + 1)
            if end < 0:
                break
            if not page.startswith(self._opening, end):
                # A longer name, or another spelling of this one, is for the search to sort out.
                return b"" if page.startswith(self._name, end + 1) else page[at : end + 1]
        return b""

    def _search(self, page: bytes) -> bytes:
        for name in self._names:
            if lines := _lines_of(name, page):
                text = b"\n%b\n" % b"\n".join(lines)
                self._name = name
                self._at = page.find(text)
                self._opening = text[: len(name) + 2] if self._at >= 0 else b""
                return text
        return b""

    def _parse(self) -> None:
        lines = self._text.split(b"\n")[1:-1]
        if len(lines) != len(self._lines):
            self._lines, self._series = [b""] * len(lines), [b""] * len(lines)
            self.samples = [({}, nan)] * len(lines)
        for index, line in enumerate(lines):
            if line == self._lines[index]:
                continue
            series, _, rest = line[len(self._name) :].rpartition(b"}")
            labels = self.samples[index][0]
            if series != self._series[index]:
                labels, self._series[index] = _parse_labels(series), series
            try:
                self.samples[index] = labels, float(rest.split()[0])  # a timestamp may follow
            except (ValueError, IndexError):
                self.samples[index] = labels, nan
        self._lines = lines


def _lines_of(name: bytes, page: bytes) -> list[bytes]:
    lines = []
    end = 0
    for _ in range(MAX_SERIES):
        at = page.find(name, end)
        if at < 0:
            break
        end = page.find(b"\n", at)
        if end < 0:
            end = len(page)
        indent = page[page.rfind(b"\n", 0, at) + 1 : at]
        if not indent.strip() and page.startswith((b"{", b" ", b"\t"), at + len(name)):
            lines.append(page[at:end])
    return lines


def _parse_labels(written: bytes) -> Labels:
    labels = {}
    text, at = written.decode(errors="replace"), 0
    while found := _LABEL.match(text, at):
        labels[found[1]] = _ESCAPE.sub(lambda m: "\n" if m[1] == "n" else m[1], found[2])
        at = found.end()
    return labels
