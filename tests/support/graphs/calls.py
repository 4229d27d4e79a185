"""What the tests of `graphed` share."""

import sdpa


def replaying(fn, *args, **options):
    """`fn` graphed, warmed up and recorded for these arguments, so that its next call replays."""
    step = sdpa.graphed(fn, **options)
    step(*args)
    step(*args)
    assert counts(step) == (0, 2, 0)
    return step


def counts(step):
    """Hits, misses and eager calls."""
    return step.cache_info()[:3]


def double(x):
    return x * 2
