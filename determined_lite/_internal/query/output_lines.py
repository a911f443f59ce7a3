"""Turns stored output into lines, for the commands, the client and the web page."""

import codecs
import re

_LONGEST_LINE = 1 << 20
_LINE_END = re.compile(r"\n")
# A match begins only at the first of several carriage returns, which keeps the search linear.
_LINE_OR_REDRAW_END = re.compile(r"(?<!\r)(?:\r*\n|\r+(?=[^\r\n]))")
# Colours and cursor movements, the choice of a character set, and the two ends of a hyperlink.
_DECORATION = re.compile(r"\x1b(?:\[[0-9:;?]*[A-Za-z]|\(B|\]8;[^\x07\x1b]*(?:\x07|\x1b\\))")


class LineSplitter:
    """Takes one machine's output in pieces, which can end inside a character or a line."""

    def __init__(self, *, splits_redraws: bool) -> None:
        """With `splits_redraws`, each state of a progress bar is a line."""
        self._end = _LINE_OR_REDRAW_END if splits_redraws else _LINE_END
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._rest = ""

    def lines(self, data: bytes) -> list[str]:
        """Those that are whole with `data`."""
        *lines, self._rest = self._end.split(self._rest + self._decoder.decode(data))
        if self._rest.endswith("\r\r"):
            self._rest = self._rest.rstrip("\r") + "\r"
        return lines + (self.last_line() if len(self._rest) > _LONGEST_LINE else [])

    def last_line(self) -> list[str]:
        """The unfinished line, if there is one."""
        rest, self._rest = (self._rest + self._decoder.decode(b"", final=True)).rstrip("\r"), ""
        return [rest] if rest else []


def as_shown(line: str) -> str:
    """The text that a terminal would be left with: no colours, and only the last state of a progress bar."""
    return _DECORATION.sub("", line).rstrip("\r").rpartition("\r")[2]
