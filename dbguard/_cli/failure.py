"""How a command fails."""


class Failure(Exception):
    """Something that the user can mend. Shown without a traceback."""

    status = 1
