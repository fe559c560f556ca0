"""Chooses a token for each row of scores."""

import triton
import triton.language as tl


@triton.jit
def _weights(scores, token, vocabulary, max_score, temperature):
    """Probabilities, scaled so that the largest is 1."""
    score = tl.load(scores + token, token < vocabulary, -float("inf"))
    return tl.exp((score - max_score) / temperature)


@triton.jit
def _kept_amount(
    scores, vocabulary, max_score, temperature, threshold, COUNT: tl.constexpr, STEP: tl.constexpr
):
    """The number, or the sum, of the weights from `threshold` up."""
    total = tl.zeros((STEP,), tl.float32)
    for start in range(0, vocabulary, STEP):
        weights = _weights(scores, start + tl.arange(0, STEP), vocabulary, max_score, temperature)
        total += tl.where((weights >= threshold) & (weights > 0), 1.0 if COUNT else weights, 0.0)
    return tl.sum(total, 0)


@triton.jit
def _find_threshold(
    scores,
    vocabulary,
    max_score,
    temperature,
    threshold,
    wanted,
    COUNT: tl.constexpr,
    STEP: tl.constexpr,
):
    """The highest threshold that keeps the wanted amount, for top-k (with COUNT) or top-p.

    Positive floats sort as their bits do, so it bisects the bits and needs no sort.
    """
    low = threshold.to(tl.int32, bitcast=True)
    # These are the bits of the float just above 1, which is the largest weight.
    high = tl.full((), 0x3F800001, tl.int32)
    while high - low > 1:
        middle = low + (high - low) // 2
        cut = middle.to(tl.float32, bitcast=True)
        kept = _kept_amount(scores, vocabulary, max_score, temperature, cut, COUNT, STEP)
        is_enough = kept >= wanted
        low = tl.where(is_enough, middle, low)
        high = tl.where(is_enough, high, middle)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def sample(scores, vocabulary, settings, seeds, out, STEP: tl.constexpr):
    """Samples one token. Grid: rows.

    A row of `settings` has the temperature (0 is greedy), min-p, top-k and top-p. A row of `seeds`
    has the seed and the position.
    """
    row = tl.program_id(0).to(tl.int64)
    scores += row * vocabulary
    temperature = tl.load(settings + 4 * row)
    # Each lane keeps the best of the tokens that it has seen. For a greedy row, that is all.
    lane = tl.arange(0, STEP)
    lane_best = tl.full((STEP,), -float("inf"), tl.float32)
    lane_token = tl.zeros((STEP,), tl.int32)
    for start in range(0, vocabulary, STEP):
        values = tl.load(scores + start + lane, start + lane < vocabulary, -float("inf"))
        lane_token = tl.where(values > lane_best, start + lane, lane_token)
        lane_best = tl.where(values > lane_best, values, lane_best)
    if temperature > 0:
        max_score = tl.max(lane_best, 0)
        # Min-p is the first threshold. Its sign is dropped, as the bits of -0 would not bisect.
        threshold = tl.abs(tl.load(settings + 4 * row + 1))
        top_k = tl.load(settings + 4 * row + 2)
        top_p = tl.load(settings + 4 * row + 3)
        if top_k > 0:
            threshold = _find_threshold(
                scores, vocabulary, max_score, temperature, threshold, top_k, COUNT=True, STEP=STEP
            )
        if top_p < 1:
            mass = top_p * _kept_amount(
                scores, vocabulary, max_score, temperature, threshold, COUNT=False, STEP=STEP
            )
            threshold = _find_threshold(
                scores, vocabulary, max_score, temperature, threshold, mass, COUNT=False, STEP=STEP
            )
        # As on the host, the token with the highest ratio of weight to exponential noise wins. Its
        # noise depends only on the seed, the position and its id.
        seed = tl.load(seeds + 2 * row)
        position = tl.load(seeds + 2 * row + 1)
        lane_best = tl.zeros((STEP,), tl.float32)
        for start in range(0, vocabulary, STEP):
            weights = _weights(scores, start + lane, vocabulary, max_score, temperature)
            # Small noises decide the winner, so they come from near 0, where floats are dense.
            uniform = tl.rand(seed, (position << 32) + start + lane) + 2.0**-32
            noise = tl.where(
                uniform < 2.0**-8, uniform + uniform * uniform / 2, -tl.log(1 - uniform)
            )
            ratios = tl.where(weights >= threshold, weights, 0.0) / noise
            lane_token = tl.where(ratios > lane_best, start + lane, lane_token)
            lane_best = tl.where(ratios > lane_best, ratios, lane_best)
    winner = tl.min(tl.where(lane_best == tl.max(lane_best, 0), lane_token, vocabulary - 1), 0)
    tl.store(out + row, winner)
