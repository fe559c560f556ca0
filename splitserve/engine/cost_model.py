"""Fits a worker's `StepCosts` to the steps that it runs.

Steps of about the same size share one running mean, and the prices are fitted to those means. A
decode worker therefore remembers what a prompt costs, however many steps have had none since. A
separate factor follows the last few seconds, so a worker that slows down says so at once.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitserve.engine.costs import StepCosts, Work

Floats = NDArray[np.float64]

# A mean follows about this many of its latest steps.
_STEPS_IN_A_MEAN = 20
# A step that took longer than this many times its mean was interrupted, and counts as no longer.
_OUTLIER_RATIO = 3
# The slowdown follows about this much of the past.
_RECENT_SECONDS = 2.0
# It also counts this much work at the usual speed, so that one cold step says little.
_UNREMARKABLE_SECONDS = 0.05
_SECONDS_BETWEEN_FITS = 0.25
# While the steps so far cannot tell two terms apart, this makes them share the time.
_RIDGE = 1e-4
_SHORTEST_STEP_SECONDS = 1e-6
# Each row has a 1 for every term that one subset keeps.
_SUBSETS = np.array(list(product((0.0, 1.0), repeat=len(StepCosts._fields))))
_KEPT_PAIRS = _SUBSETS[:, :, None] * _SUBSETS[:, None, :]


class TimedStep(NamedTuple):
    work: Work
    seconds: float


@dataclass
class _Mean:
    terms: Floats
    seconds: float
    steps: int = 1

    def add(self, terms: Floats, seconds: float) -> None:
        if self.steps == 1:
            # The first step may be the one that was interrupted.
            self.seconds = min(self.seconds, _OUTLIER_RATIO * seconds)
        self.steps = min(self.steps + 1, _STEPS_IN_A_MEAN)
        self.terms += (terms - self.terms) / self.steps
        self.seconds += (min(seconds, _OUTLIER_RATIO * self.seconds) - self.seconds) / self.steps


class CostModel:
    def __init__(self, trial_steps: Iterable[TimedStep] = ()) -> None:
        self.costs = StepCosts()
        self._fitted = StepCosts()
        self._means: dict[tuple[int, ...], _Mean] = {}
        self._seconds_since_fit = 0.0
        # These sum the times and the terms of the latest steps. Each new fit prices them anew, or
        # a change of speed would count twice: in the fit, and in the slowdown.
        self._recent_seconds = 0.0
        self._recent_terms = np.zeros(len(StepCosts._fields))
        for step in trial_steps:
            self._add_to_mean(*step)
        if self._means:
            self._fit()
            self.costs = self._fitted

    def observe(self, work: Work, seconds: float, idle_seconds: float = 0) -> None:
        """Learns from a step, before which the worker had been idle for `idle_seconds`."""
        seconds = max(seconds, _SHORTEST_STEP_SECONDS)
        known_sizes = len(self._means)
        self._add_to_mean(work, seconds)
        self._seconds_since_fit += seconds
        if len(self._means) > known_sizes or self._seconds_since_fit >= _SECONDS_BETWEEN_FITS:
            self._fit()
        self.costs = self._fitted.scaled(self._follow_slowdown(work, seconds, idle_seconds))

    def _add_to_mean(self, work: Work, seconds: float) -> None:
        counts = (work.stream_rows, work.prompt_tokens, work.stream_keys + work.prompt_keys)
        size = tuple(int(count).bit_length() for count in counts)
        terms = np.array(work.terms, np.float64)
        if size in self._means:
            most = _OUTLIER_RATIO * self._fitted.seconds(work) or math.inf
            self._means[size].add(terms, min(seconds, most))
        else:
            # The fit may be far too low for a new size, so it does not bound the first step.
            self._means[size] = _Mean(terms, seconds)

    def _follow_slowdown(self, work: Work, seconds: float, idle_seconds: float) -> float:
        """Returns how many times as long as the fit says the latest steps took."""
        # One long freeze counts for no more than the recent past, so it is soon forgotten.
        counted = min(1, _RECENT_SECONDS / seconds)
        kept = math.exp(-(idle_seconds + seconds) / _RECENT_SECONDS)
        self._recent_seconds = kept * self._recent_seconds + counted * seconds
        self._recent_terms = kept * self._recent_terms + counted * np.array(work.terms)
        fitted_seconds = float(self._recent_terms.dot(self._fitted))
        took = self._recent_seconds + _UNREMARKABLE_SECONDS
        return took / (fitted_seconds + _UNREMARKABLE_SECONDS)

    def _fit(self) -> None:
        self._seconds_since_fit = 0
        means = self._means.values()
        self._fitted = fit_costs(
            np.array([mean.terms for mean in means]),
            np.array([mean.seconds for mean in means]),
            np.array([mean.steps for mean in means], np.float64),
        )


def fit_costs(terms: Floats, seconds: Floats, weights: Floats) -> StepCosts:
    """Least squares of the relative error, with no negative price.

    The terms are few, so every subset of them is fitted at once, and the best legal fit wins.
    """
    targets = np.sqrt(weights)
    rows = terms * (targets / seconds)[:, None]
    # The terms differ by many orders of magnitude, so each is scaled to a length of 1.
    lengths = np.linalg.norm(rows, axis=0)
    lengths[lengths == 0] = 1
    columns = rows / lengths
    projections = columns.T @ targets
    normals = _KEPT_PAIRS * (columns.T @ columns) + _RIDGE * np.eye(len(lengths))
    fits = np.linalg.solve(normals, (_SUBSETS * projections)[:, :, None])[:, :, 0]
    legal = fits[fits.min(axis=1) >= 0]
    best = legal[np.argmax(legal @ projections)]
    return StepCosts(*(best / lengths).tolist())
