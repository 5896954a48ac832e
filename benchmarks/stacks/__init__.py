"""The apps in `integrations`, with their own wiring and a slow culprit added."""

import sqlalchemy as sa

HEAVY = sa.text("SELECT count(*) FROM (SELECT generate_series(1, 4000000)) AS n")
"""The database finishes about five a second."""
