"""Runs a property on seeded examples: a few by default, and many under ``--long``."""

import random

import hypothesis
from hypothesis import strategies as st


def for_examples(request, quick, long, check):
    """``check`` takes a `Choices`. Each test gets examples of its own, the same in every run."""
    settings = hypothesis.settings(
        max_examples=long if request.config.getoption("long") else quick,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        report_multiple_bugs=False,
    )

    @hypothesis.seed(f"{request.node.name} {request.config.getoption('seed')}")
    @settings
    @hypothesis.given(st.data())
    def holds(data):
        check(Choices(data))

    holds()


class Choices:
    """A failure shrinks towards the first option, and towards no."""

    def __init__(self, data):
        self._draw = data.conjecture_data.draw

    def __call__(self, *options):
        return options[self.between(0, len(options) - 1)]

    def usually(self, *options):
        """The first, more than half of the time."""
        return self(*options) if self.one_in(2) else options[0]

    def between(self, low, high):
        """Hypothesis mixes constants of imported modules into ranges that reach 100."""
        count = high - low + 1
        if count <= 100:
            return low + self._draw(st.integers(0, count - 1))
        return low + (100 * self.between(0, (count - 1) // 100) + self.between(0, 99)) % count

    def one_in(self, count):
        return self.between(1, count) == count


class EvenChoices(Choices):
    """Independent of other examples' choices. Hypothesis favours small changes to simple ones."""

    def __init__(self, seed):
        self.between = random.Random(seed).randint
