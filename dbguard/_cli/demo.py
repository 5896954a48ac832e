"""`dbguard demo`."""

from argparse import Namespace

from dbguard._cli.failure import Failure


def demo(options: Namespace) -> int:
    try:
        from dbguard._demo import replay  # noqa: PLC0415 (needs the extra)
    except ModuleNotFoundError as error:
        raise Failure(
            f"the demo needs {error.name}. Install dbguard with its extra: "
            'pip install ".[demo]" in a clone, or pip install "dbguard[demo] @ git+URL"'
        ) from None
    try:
        if options.serve is None:
            replay.run(options.database_url, options.redis_url)
        else:
            replay.keep_serving(options.serve, options.database_url, options.redis_url)
    except replay.DemoError as error:
        raise Failure(error) from None
    return 0
