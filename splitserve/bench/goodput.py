"""Finds the highest rate at which enough requests meet their latency targets."""

import math
from collections.abc import Iterator, Mapping

# A rate is good if this share of the requests that were sent meet every target.
ATTAINMENT = 0.9

# The search ends once a good rate and a bad one are this close.
_PRECISION = 1.1
# It gives up below this share of the first rate, since each halving takes twice as long.
_LOWEST_SHARE = 1 / 16
_MAX_RUNS = 12


def highest_good_rate(attainments: Mapping[float, float]) -> float | None:
    """A rate counts only if every lower one that was tried is good too."""
    lowest_bad = _lowest_bad_rate(attainments)
    return max((rate for rate in attainments if rate < lowest_bad), default=None)


def rates_to_try(first_rate: float, attainments: Mapping[float, float]) -> Iterator[float]:
    """Doubles or halves the rate, and then bisects. Add each rate's result to `attainments`."""
    rate = first_rate
    for _ in range(_MAX_RUNS):
        yield rate
        good = highest_good_rate(attainments)
        bad = _lowest_bad_rate(attainments)
        if good is None:
            rate = bad / 2
        elif bad == math.inf:
            rate = 2 * good
        elif bad > _PRECISION * good:
            rate = float(f"{math.sqrt(good * bad):.3g}")
        else:
            return
        if rate < _LOWEST_SHARE * first_rate:
            return


def describe_goodput(attainments: Mapping[float, float]) -> str:
    good = highest_good_rate(attainments)
    share = f"{ATTAINMENT:.0%} of requests"
    if good is None:
        return f"Goodput: not even at {min(attainments):g} a second did {share} meet the targets."
    bound = "at least " if good == max(attainments) else ""
    return f"Goodput: {bound}{good:g} requests a second, the most at which {share} met the targets."


def _lowest_bad_rate(attainments: Mapping[float, float]) -> float:
    bad_rates = (rate for rate, attained in attainments.items() if attained < ATTAINMENT)
    return min(bad_rates, default=math.inf)
