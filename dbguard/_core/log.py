"""The logger, and log lines for problems that would otherwise repeat with every request."""

import logging
import traceback

logger = logging.getLogger("dbguard")


class LogOnce:
    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._logged: set[str] = set()

    def problem(self, problem: str, error: BaseException | None = None) -> None:
        if problem not in self._logged:
            self._logged.add(problem)
            logger.warning("%s: %s%s", self._subject, problem, _origin(error))


def printable(value: object) -> str:
    """Return `value` as text, with characters that could control a terminal replaced."""
    return "".join(each if each.isprintable() else "\ufffd" for each in str(value))


def trace_of(error: BaseException) -> str:
    """An exception's type and traceback, without its text, which may quote SQL parameters."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"{type(error).__name__}:\n{frames.rstrip()}"


def _origin(error: BaseException | None) -> str:
    """An exception's type and place. Its text is left out: it may quote SQL parameters."""
    if error is None or (link := error.__traceback__) is None:
        return ""
    while link.tb_next is not None:
        link = link.tb_next
    return f" ({type(error).__name__} at {link.tb_frame.f_code.co_filename}:{link.tb_lineno})"
