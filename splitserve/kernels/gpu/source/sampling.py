"""Chooses a token for each row of scores.

A token's weight is its probability, scaled so that the largest is 1. A program has STEP lanes, and
each lane has every STEP-th token.

Top-k and top-p bisect for the lowest weight to keep. So that each step need not read the whole
vocabulary, every lane lists those of its tokens that are still in question, in its own column of
`lists`. No lane depends on another and nothing is atomic, so each run gives the same bits.
"""

import triton
import triton.language as tl

# Positive floats sort as their bits do, so weights are compared and bisected as integers.
_BITS_OF_ONE = tl.constexpr(0x3F800000)
# The first cut is at a weight of 2^-16, which few tokens of a trained model reach.
_FIRST_CUT = tl.constexpr(0x3F800000 - (16 << 23))
# Lists that are no longer than this are not worth shortening.
_SHORT_LIST = tl.constexpr(2)
# A pass over the vocabulary has this many loads in flight, less one.
_STAGES = tl.constexpr(4)


@triton.jit
def _read(row, lists, counts, index, LISTED: tl.constexpr):
    """Each lane's token number `index` and its weight, which is 0 if the lane has no such token.

    `row` has the scores, their number, the largest of them and the temperature.
    """
    scores, vocabulary, max_score, temperature = row
    token = index * counts.shape[0] + tl.arange(0, counts.shape[0])
    if LISTED:
        token = tl.load(lists + token, index < counts, vocabulary)
    score = tl.load(scores + token, token < vocabulary, -float("inf"))
    weight = tl.exp((score - max_score) / temperature)
    # This also drops NaN, whose bits would sort above every weight.
    return token, tl.where(weight > 0, weight, 0.0)


@triton.jit
def _list_between(row, lists, counts, depth, low, high, LISTED: tl.constexpr):
    """Lists the tokens whose weights lie from `low` to `high`, and returns each lane's count."""
    lane = tl.arange(0, counts.shape[0])
    listed = tl.zeros_like(counts)
    # Another thread may hold a lane when its list is written than when it is read.
    tl.debug_barrier()
    for index in tl.range(depth, num_stages=1 if LISTED else _STAGES):
        token, weight = _read(row, lists, counts, index, LISTED)
        bits = weight.to(tl.int32, bitcast=True)
        is_inside = (bits >= low) & (bits <= high)
        tl.store(lists + listed * counts.shape[0] + lane, token, is_inside)
        listed += is_inside.to(tl.int32)
    tl.debug_barrier()
    return listed


@triton.jit
def _measure(row, lists, counts, depth, low, cut, high, COUNT: tl.constexpr, LISTED: tl.constexpr):
    """For each lane's weights from `low` to `high`: the amounts from `cut` up and below it, and
    the nearest weights on those two sides. An amount is a sum, or with COUNT a number of tokens.
    """
    upper = tl.zeros(counts.shape, tl.float32)
    lower = tl.zeros(counts.shape, tl.float32)
    least_upper = tl.zeros_like(counts) + high
    most_lower = tl.zeros_like(counts)
    for index in tl.range(depth, num_stages=1 if LISTED else _STAGES):
        _, weight = _read(row, lists, counts, index, LISTED)
        bits = weight.to(tl.int32, bitcast=True)
        is_upper = (bits >= cut) & (bits <= high)
        is_lower = (bits >= low) & (bits < cut)
        upper += tl.where(is_upper, 1.0 if COUNT else weight, 0.0)
        lower += tl.where(is_lower, 1.0 if COUNT else weight, 0.0)
        least_upper = tl.where(is_upper, tl.minimum(least_upper, bits), least_upper)
        most_lower = tl.where(is_lower, tl.maximum(most_lower, bits), most_lower)
    return upper, lower, least_upper, most_lower


@triton.jit
def _narrow(low, high, wanted, upper, least_upper, most_lower):
    """Keeps the side of a cut on which the threshold lies, and what is still wanted from it."""
    amount = tl.sum(upper, 0)
    if amount >= wanted:
        low = tl.min(least_upper, 0)
    else:
        high = tl.max(most_lower, 0)
        wanted -= amount
    return low, high, wanted


@triton.jit
def _find_threshold(row, lists, low, wanted, COUNT: tl.constexpr, STEP: tl.constexpr):
    """The highest weight from `low` up that keeps `wanted` tokens, or that share of the mass."""
    counts = tl.zeros((STEP,), tl.int32)
    depth = tl.cdiv(row[1], STEP)
    high = tl.full((), _BITS_OF_ONE, tl.int32)
    upper, lower, least_upper, most_lower = _measure(
        row, lists, counts, depth, low, tl.maximum(low, _FIRST_CUT), high, COUNT, LISTED=False
    )
    if not COUNT:
        wanted *= tl.sum(upper + lower, 0)
    low, high, wanted = _narrow(low, high, wanted, upper, least_upper, most_lower)
    counts = _list_between(row, lists, counts, depth, low, high, LISTED=False)
    depth = tl.max(counts, 0)
    while low < high:
        cut = high - (high - low) // 2
        upper, lower, least_upper, most_lower = _measure(
            row, lists, counts, depth, low, cut, high, COUNT, LISTED=True
        )
        low, high, wanted = _narrow(low, high, wanted, upper, least_upper, most_lower)
        if depth > _SHORT_LIST:
            counts = _list_between(row, lists, counts, depth, low, high, LISTED=True)
            depth = tl.max(counts, 0)
    return low


@triton.jit
def least_kept(row, lists, settings, STEP: tl.constexpr):
    """The bits of the lowest weight that min-p, then top-k and then top-p keep."""
    # The least threshold is 1, which leaves out only weights of 0.
    threshold = tl.maximum(tl.load(settings + 1).to(tl.int32, bitcast=True), 1)
    top_k = tl.load(settings + 2)
    top_p = tl.load(settings + 3)
    if top_k > 0:
        threshold = _find_threshold(row, lists, threshold, top_k, COUNT=True, STEP=STEP)
    if top_p < 1:
        threshold = _find_threshold(row, lists, threshold, top_p, COUNT=False, STEP=STEP)
    return threshold


@triton.jit
def _race(row, lists, counts, depth, seed, position, LISTED: tl.constexpr):
    """Each lane's highest ratio of weight to exponential noise, and its token.

    As on the host, a token's noise depends only on the seed, the position and its id.
    """
    lane_best = tl.zeros(counts.shape, tl.float32)
    lane_token = tl.zeros_like(counts)
    for index in tl.range(depth, num_stages=1 if LISTED else _STAGES):
        token, weight = _read(row, lists, counts, index, LISTED)
        # Small noises decide the winner, so they come from near 0, where floats are dense.
        uniform = tl.rand(seed, (position << 32) + token) + 2.0**-32
        noise = tl.where(uniform < 2.0**-8, uniform + uniform * uniform / 2, -tl.log(1 - uniform))
        ratio = weight / noise
        lane_token = tl.where(ratio > lane_best, token, lane_token)
        lane_best = tl.where(ratio > lane_best, ratio, lane_best)
    return lane_best, lane_token


@triton.jit
def sample(scores, vocabulary, settings, seeds, lists, out, STEP: tl.constexpr):
    """Samples one token. Grid: rows.

    A row of `settings` has the temperature (0 is greedy), min-p, top-k and top-p. A row of `seeds`
    has the seed and the position. `lists` has room for each row's vocabulary, in whole steps.
    """
    number = tl.program_id(0).to(tl.int64)
    depth = tl.cdiv(vocabulary, STEP)
    scores += number * vocabulary
    lists += number * depth * STEP
    settings += 4 * number
    temperature = tl.load(settings)
    # Each lane keeps the best of the tokens that it has seen. For a greedy row, that is all.
    lane = tl.arange(0, STEP)
    lane_best = tl.full((STEP,), -float("inf"), tl.float32)
    lane_token = tl.zeros((STEP,), tl.int32)
    for start in tl.range(0, vocabulary, STEP, num_stages=_STAGES):
        values = tl.load(scores + start + lane, start + lane < vocabulary, -float("inf"))
        lane_token = tl.where(values > lane_best, start + lane, lane_token)
        lane_best = tl.where(values > lane_best, values, lane_best)
    if temperature > 0:
        row = (scores, vocabulary, tl.max(lane_best, 0), temperature)
        threshold = least_kept(row, lists, settings, STEP)
        seed = tl.load(seeds + 2 * number)
        position = tl.load(seeds + 2 * number + 1)
        counts = tl.zeros((STEP,), tl.int32)
        if threshold > 1:
            # Noise costs more than a pass does, so only the tokens that are kept get any.
            counts = _list_between(row, lists, counts, depth, threshold, _BITS_OF_ONE, LISTED=False)
            depth = tl.max(counts, 0)
            lane_best, lane_token = _race(row, lists, counts, depth, seed, position, LISTED=True)
        else:
            lane_best, lane_token = _race(row, lists, counts, depth, seed, position, LISTED=False)
    winner = tl.min(tl.where(lane_best == tl.max(lane_best, 0), lane_token, vocabulary - 1), 0)
    tl.store(out + number, winner)
