"""Chooses a token for each row of scores."""

import triton
import triton.language as tl


@triton.jit
def _weights(scores, at, vocabulary, best, temperature):
    return tl.exp((tl.load(scores + at, at < vocabulary, -float("inf")) - best) / temperature)


@triton.jit
def _amount(scores, vocabulary, best, temperature, least, COUNT: tl.constexpr, STEP: tl.constexpr):
    """The number, or the sum, of the weights from `least` up."""
    total = tl.zeros((STEP,), tl.float32)
    for start in range(0, vocabulary, STEP):
        weights = _weights(scores, start + tl.arange(0, STEP), vocabulary, best, temperature)
        total += tl.where((weights >= least) & (weights > 0), 1.0 if COUNT else weights, 0.0)
    return tl.sum(total, 0)


@triton.jit
def _cut(
    scores, vocabulary, best, temperature, least, wanted, COUNT: tl.constexpr, STEP: tl.constexpr
):
    """The highest cut that keeps the wanted amount. Bisecting a float's bits needs no sort."""
    low = least.to(tl.int32, bitcast=True)
    high = tl.full((), 0x3F800001, tl.int32)  # just above 1, the largest weight
    while high - low > 1:
        middle = low + (high - low) // 2
        cut = middle.to(tl.float32, bitcast=True)
        is_enough = _amount(scores, vocabulary, best, temperature, cut, COUNT, STEP) >= wanted
        low, high = tl.where(is_enough, middle, low), tl.where(is_enough, high, middle)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def sample(scores, vocabulary, settings, seeds, out, STEP: tl.constexpr):
    """Settings are temperature (0 is greedy), min-p, top-k and top-p. Grid: rows."""
    row = tl.program_id(0).to(tl.int64)
    scores += row * vocabulary
    temperature = tl.load(settings + 4 * row)
    lane = tl.arange(0, STEP)
    leading = tl.full((STEP,), -float("inf"), tl.float32)
    leader = tl.zeros((STEP,), tl.int32)
    for start in range(0, vocabulary, STEP):
        values = tl.load(scores + start + lane, start + lane < vocabulary, -float("inf"))
        leader = tl.where(values > leading, start + lane, leader)
        leading = tl.where(values > leading, values, leading)
    if temperature > 0:
        best, least = tl.max(leading, 0), tl.abs(tl.load(settings + 4 * row + 1))
        top_k, top_p = tl.load(settings + 4 * row + 2), tl.load(settings + 4 * row + 3)
        if top_k > 0:
            least = _cut(scores, vocabulary, best, temperature, least, top_k, True, STEP)
        if top_p < 1:
            mass = top_p * _amount(scores, vocabulary, best, temperature, least, False, STEP)
            least = _cut(scores, vocabulary, best, temperature, least, mass, False, STEP)
        # A race, as on the CPU: a token's noise depends on the seed, the position and its id.
        seed, position = tl.load(seeds + 2 * row), tl.load(seeds + 2 * row + 1)
        leading = tl.zeros((STEP,), tl.float32)
        for start in range(0, vocabulary, STEP):
            weights = _weights(scores, start + lane, vocabulary, best, temperature)
            # Small noises decide the race, so they come from near 0, where floats are dense.
            u = tl.rand(seed, (position << 32) + start + lane) + 2.0**-32
            noise = tl.where(u < 2.0**-8, u + u * u / 2, -tl.log(1 - u))
            speeds = tl.where(weights >= least, weights, 0.0) / noise
            leader = tl.where(speeds > leading, start + lane, leader)
            leading = tl.where(speeds > leading, speeds, leading)
    winner = tl.min(tl.where(leading == tl.max(leading, 0), leader, vocabulary - 1), 0)
    tl.store(out + row, winner)
