"""Samples a whole step on the device, by the rules of `sampler`. Only tokens come back."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from splitserve.engine.sampling_params import SampleRequest, Token
from splitserve.executor.batches import upload
from splitserve.executor.runner import Collect
from splitserve.executor.sampler import GREEDY_BELOW
from splitserve.kernels.gpu.backend import TritonKernels


def start_sampling(
    kernels: TritonKernels, logits: Tensor, draws: list[SampleRequest]
) -> tuple[Tensor, Collect]:
    """The tokens on the device, and a function to call once the device has finished."""
    asked, device = [draw.sampling for draw in draws], kernels.device
    settings = [
        (s.temperature * (s.temperature >= GREEDY_BELOW), s.min_p, s.top_k, s.top_p) for s in asked
    ]
    seeds = np.array([(draw.sampling.seed, draw.position) for draw in draws], np.uint64)
    scores = _masked(_adjusted(logits, draws), draws)
    tokens = kernels.sample(
        scores,
        upload(settings, np.float32, device),
        upload(seeds.view(np.int64), np.int64, device),
    )
    if any(draw.given is not None for draw in draws):
        given = upload([-1 if d.given is None else d.given for d in draws], np.int64, device)
        tokens = torch.where(given < 0, tokens, given)
    results = [tokens, scores.amax(1).isfinite()]  # NaN counts as the largest
    if counts := [s.logprobs for s in asked if s.logprobs is not None]:
        logprobs = logits.log_softmax(1)
        results += [
            logprobs.gather(1, tokens[:, None]),
            *logprobs.topk(min(max(counts), logits.shape[1])),
        ]
    on_host = [result.to("cpu", non_blocking=True) for result in results]

    def collect() -> list[Token | None]:
        answers: list[Token | None] = []
        rows = zip(asked, *(result.tolist() for result in on_host), strict=True)
        for sampling, token, is_number, *scores in rows:
            if not is_number:
                answers.append(None)
            elif sampling.logprobs is None:
                answers.append(Token(token))
            else:
                (logprob,), values, ids = scores
                likeliest = tuple(zip(ids, values, strict=True))[: sampling.logprobs]
                answers.append(Token(token, logprob, likeliest))
        return answers

    return tokens, collect


def _masked(scores: Tensor, draws: list[SampleRequest]) -> Tensor:
    if all(draw.allowed is None for draw in draws):
        return scores
    width, device = -(-scores.shape[1] // 8), scores.device
    masks = bytearray().join((d.allowed or b"\xff" * width)[:width] for d in draws)
    packed = upload(np.frombuffer(masks, np.uint8), np.uint8, device).view(-1, width, 1)
    bits = (packed >> torch.arange(8, dtype=torch.uint8, device=device)) & 1
    return scores.masked_fill(bits.flatten(1)[:, : scores.shape[1]] == 0, -torch.inf)


def _adjusted(logits: Tensor, draws: list[SampleRequest]) -> Tensor:
    """Few tokens are biased or penalised, so the host lists them."""
    places: list[int] = []
    changes: list[tuple[float, float, float]] = []
    for row, draw in enumerate(draws):
        sampling, seen = draw.sampling, set(draw.history)
        made = Counter(draw.history[draw.prompt_length :])
        is_early = draw.position - draw.prompt_length < sampling.min_tokens
        banned = sampling.stop_tokens if is_early else frozenset()
        for token in {*seen, *banned, *sampling.logit_bias}:
            count = made.get(token, 0)
            cost = count and sampling.presence_penalty + sampling.frequency_penalty * count
            factor = sampling.repetition_penalty if token in seen else 1
            places.append(row * logits.shape[1] + token)
            bias = sampling.logit_bias.get(token, 0)
            changes.append((bias, factor, np.inf if token in banned else cost))
    if not places:
        return logits
    scores, at = logits.clone(), upload(places, np.int64, logits.device)
    biases, factors, costs = upload(changes, np.float32, logits.device).unbind(1)
    biased = scores.view(-1)[at] + biases
    scores.view(-1).scatter_(
        0, at, torch.where(biased > 0, biased / factors, biased * factors) - costs
    )
    return scores
