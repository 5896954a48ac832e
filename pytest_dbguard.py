"""dbguard's pytest fixture.

pytest loads this module in every run, before any `conftest.py`. So it stands outside the package,
and imports that only for a test that asks: SQLAlchemy and prometheus-client, once imported, would
miss what a `conftest.py` sets up for them.
"""

from collections.abc import Iterator

import pytest


@pytest.fixture
def dbguard_reset() -> Iterator[None]:
    """Call `dbguard.testing.reset` on every guard of this process, before the test and after it."""
    from dbguard import Guard, testing  # noqa: PLC0415
    from dbguard._core.lifecycle import open_guards  # noqa: PLC0415

    close = Guard.close

    def reset_and_close(guard: Guard) -> None:
        # Its entries and controls would outlive it, and the next test's guard would find them.
        if guard in open_guards():
            testing.reset(guard)
        close(guard)

    for guard in open_guards():
        testing.reset(guard)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Guard, "close", reset_and_close)
        yield
    for guard in open_guards():
        testing.reset(guard)
