"""What becomes of vLLM's and SGLang's flags. docs/from-vllm.md is made from this table.

A flag that splitserve has under the same name, with the same values, is not listed.
"""

import json
from collections.abc import Callable, Mapping
from typing import NamedTuple, get_args

from splitserve.config import Quantisation

# These are splitserve's flags, each with its value.
OwnFlags = dict[str, str]


class Renamed(NamedTuple):
    to: str
    # Each of these values is replaced too. None leaves the flag at its default.
    values: Mapping[str, str | None] = {}


class Converted(NamedTuple):
    summary: str
    # This raises ValueError, with the advice, for a value that has no counterpart.
    convert: Callable[[str], OwnFlags]


class Unneeded(NamedTuple):
    reason: str
    takes_value: bool = True
    # If there are any, other values are refused with the advice.
    values: tuple[str, ...] = ()
    advice: str = ""


class Refused(NamedTuple):
    advice: str


Verdict = Renamed | Converted | Unneeded | Refused

_DRAFTING_METHODS = {"mtp": "mtp", "deepseek_mtp": "mtp", "ngram": "lookup"}
_SGLANG_DRAFTING_METHODS = {"EAGLE": "mtp", "NEXTN": "mtp", "NGRAM": "lookup"}
# A checkpoint's own config.json says if it is in one of these.
_STORED_FORMATS = ("fp8", "deepseek_v4_fp8", "compressed-tensors")
_OWN_DRAFTING = "Use --speculative-tokens N, which drafts with the MTP layer or by prompt lookup."


def _speculative_config(text: str) -> OwnFlags:
    try:
        settings = json.loads(text)
        method = _DRAFTING_METHODS[settings["method"]]
        tokens = settings.get("num_speculative_tokens", 1)
    except (ValueError, KeyError, TypeError):
        raise ValueError(_OWN_DRAFTING) from None
    return {"--speculative-method": method, "--speculative-tokens": str(tokens)}


def _speculative_algorithm(name: str) -> OwnFlags:
    if name.upper() not in _SGLANG_DRAFTING_METHODS:
        raise ValueError(_OWN_DRAFTING)
    # SGLang drafts three tokens for DeepSeek unless it is told otherwise.
    method = _SGLANG_DRAFTING_METHODS[name.upper()]
    return {"--speculative-method": method, "--speculative-tokens": "3"}


def _quantization(name: str) -> OwnFlags:
    if name in get_args(Quantisation):
        return {"--quantization": name}
    if name not in _STORED_FORMATS:
        raise ValueError(
            "Serve an FP8 checkpoint, or a 16-bit one with --quantization int4 or int8."
        )
    return {}


def _switch(reason: str) -> Unneeded:
    return Unneeded(reason, takes_value=False)


_PARSERS = "The parsers are chosen from the chat template."
_KERNELS = "Kernels are chosen for the device."
_GRAPHS = "Nothing is compiled with torch, and graphs are captured for --max-num-seqs."
_ORDER = "Priority always counts, short prompts go first, and --target-itl-ms sizes steps."

# Each key has the flags, apart by spaces, that share a verdict.
_TABLE: dict[str, Verdict] = {
    "--model-path": Renamed("--model"),
    "--tp --tp-size": Renamed("--tensor-parallel-size"),
    "--pp --pp-size": Renamed("--pipeline-parallel-size"),
    "-ep": Renamed("--enable-expert-parallel"),
    "--max-model-len --context-length": Renamed("--max-model-len", {"auto": None, "-1": None}),
    "--max-running-requests": Renamed("--max-num-seqs"),
    "--chunked-prefill-size": Renamed("--max-num-batched-tokens"),
    "--mem-fraction-static --device-memory-utilization": Renamed("--gpu-memory-utilization"),
    "--max-total-tokens": Renamed("--kv-cache-tokens"),
    "--page-size": Renamed("--block-size"),
    "--dtype": Renamed("--dtype", {"bf16": "bfloat16", "float": "float32"}),
    "--kv-cache-dtype": Renamed(
        "--kv-cache-dtype", {"fp8_e4m3": "fp8", "fp8_ds_mla": "fp8", "bf16": "bfloat16"}
    ),
    "--quantization -q": Converted(
        "--quantization, for int8 and int4; the values fp8, deepseek_v4_fp8 and "
        "compressed-tensors leave the weights as they are stored",
        _quantization,
    ),
    "--disable-cuda-graph": Renamed("--enforce-eager"),
    "--device-ids": Renamed("--devices"),
    "--max-num-queued-reqs": Renamed("--max-queued-requests"),
    "--no-enable-log-requests": Renamed("--disable-log-requests"),
    "--speculative-num-steps --spec-tokens": Renamed("--speculative-tokens"),
    "--speculative-config -sc": Converted(
        "--speculative-method and --speculative-tokens, for mtp and ngram", _speculative_config
    ),
    "--speculative-algorithm": Converted(
        "--speculative-method, for EAGLE or NEXTN with the MTP layer, and NGRAM",
        _speculative_algorithm,
    ),
    "--trust-remote-code": _switch("No code in a checkpoint is run."),
    "--enable-prefix-caching": _switch("Prefixes are always cached."),
    "--enable-chunked-prefill --enable-mixed-chunk": _switch("Prompts are always chunked."),
    "--enable-auto-tool-choice --enable-reasoning": _switch(_PARSERS),
    "--reasoning-parser --tool-call-parser": Unneeded(_PARSERS),
    "--tokenizer-mode": Unneeded("The tokenizer and the chat format come from the checkpoint."),
    "--chat-template-content-format": Unneeded("A template always gets content as a string."),
    "--structured-outputs-config --guided-decoding-backend --grammar-backend": Unneeded(
        "llguidance enforces every format."
    ),
    "--load-format": Unneeded(
        "Weights are read from safetensors.",
        values=("auto", "safetensors", "fastsafetensors", "runai_streamer", "instanttensor"),
        advice="Serve a checkpoint that is in safetensors.",
    ),
    "--model-loader-extra-config --safetensors-load-strategy": Unneeded(
        "Each rank reads only its own share of the weights."
    ),
    "--generation-config": Unneeded(
        "The checkpoint's generation_config.json always gives the defaults.",
        values=("auto",),
        advice="Edit that file, or give the settings in each request.",
    ),
    "--attention-backend --attention-config -ac --moe-backend --moe-runner-backend "
    "--linear-backend --kernel-config --sampling-backend --prefill-attention-backend "
    "--decode-attention-backend": Unneeded(_KERNELS),
    "--enable-flashinfer-autotune --no-enable-flashinfer-autotune --enable-flashinfer-mla": _switch(
        _KERNELS
    ),
    "--all2all-backend --moe-a2a-backend --deepep-mode": Unneeded(
        "Experts exchange tokens through torch.distributed."
    ),
    "--disable-custom-all-reduce": _switch("Collectives are those of torch.distributed."),
    "--compilation-config -cc -O --optimization-level --max-cudagraph-capture-size "
    "--cuda-graph-max-bs --torch-compile-max-bs": Unneeded(_GRAPHS),
    "--enable-torch-compile": _switch(_GRAPHS),
    "--async-scheduling": _switch("Steps overlap wherever that helps."),
    "--scheduling-policy --schedule-policy --long-prefill-token-threshold "
    "--max-num-partial-prefills --max-prefill-tokens": Unneeded(_ORDER),
    "--no-disable-hybrid-kv-cache-manager": _switch("Each kind of cache entry has its own pool."),
    "--swap-space": Unneeded("A preempted sequence is computed again."),
    "--speculative-eagle-topk": Unneeded(
        "Drafts are one chain.", values=("1",), advice="Leave it out."
    ),
    "--speculative-num-draft-tokens": Unneeded("--speculative-tokens gives the number of drafts."),
    "--distributed-executor-backend": Unneeded(
        "A worker starts its own ranks.",
        values=("mp", "uni"),
        advice="For a Ray cluster, give --ray ADDRESS (docs/ray.md).",
    ),
    "--api-server-count": Unneeded("For more gateways, run splitserve gateway again."),
    "--seed --random-seed": Unneeded("Each request has its own seed."),
    "--enable-log-requests --log-requests": _switch("Requests are logged, without their text."),
    "--disable-log-stats --disable-uvicorn-access-log": _switch("There is no such log."),
    "--uvicorn-log-level": Unneeded("--log-level covers every log."),
    "--enable-metrics": _switch("/metrics is always served."),
    "--enable-prompt-tokens-details --enable-cache-report": _switch(
        "Usage always has the cached tokens."
    ),
    "--enable-request-id-headers": _switch("Replies always have X-Request-Id."),
    "--allowed-methods --allowed-headers": Unneeded("An allowed origin may use any."),
    "--dp --dp-size --enable-dp-attention --enable-dp-lm-head --moe-dense-tp-size": Refused(
        "Give a layout in place of SGLang's sizes. --tp 16 --dp 2 --enable-dp-attention is "
        "--decode dp=2,tp=8, and likewise --prefill."
    ),
    "--ep --ep-size --expert-parallel-size --enable-ep-moe": Refused(
        "Use --enable-expert-parallel, or a layout such as --decode tp=8,ep=8."
    ),
    "--nnodes --node-rank --dist-init-addr --master-addr --master-port --headless "
    "--data-parallel-address --data-parallel-rpc-port --data-parallel-size-local "
    "--data-parallel-start-rank --data-parallel-hybrid-lb": Refused(
        "Start splitserve router and gateway, and on each host splitserve decode with --nnodes, "
        "--node-rank and --master-addr (docs/layouts.md)."
    ),
    "--kv-transfer-config --disaggregation-mode --disaggregation-transfer-backend "
    "--disaggregation-bootstrap-port": Refused(
        "splitserve up already runs prefill and decode apart. On separate hosts, run splitserve "
        "prefill and decode with a router (docs/deploying.md)."
    ),
    "--disaggregation-ib-device": Refused("Give each worker --ucx-devices, such as mlx5_0:1."),
    "--decode-context-parallel-size -dcp --prefill-context-parallel-size": Refused(
        "Use --data-parallel-size, with which each replica holds only its own requests' cache."
    ),
    "--kv-offloading-size --kv-offloading-backend --enable-hierarchical-cache --hicache-ratio "
    "--hicache-size": Refused("Use --host-cache SIZE or --disk-cache DIR."),
    "--num-gpu-blocks-override --kv-cache-memory-bytes": Refused("Use --kv-cache-tokens."),
    "--no-enable-prefix-caching --disable-radix-cache": Refused(
        "Prefixes are always cached. To miss the cache, give each request its own cache_salt."
    ),
    "--no-enable-chunked-prefill": Refused(
        "Prompts are always chunked. For longer chunks, raise --max-num-batched-tokens."
    ),
    "--enable-eplb --eplb-config --ep-num-redundant-experts": Refused(
        "Use --expert-load and --redundant-experts, which place experts once, at start-up."
    ),
    "--enable-dbo --enable-two-batch-overlap": Refused("Leave it out: a step runs as one batch."),
    "--speculative-draft-model-path --spec-model --spec-method": Refused(_OWN_DRAFTING),
    "--hf-overrides --json-model-override-args --rope-scaling --override-generation-config "
    "--tokenizer --tokenizer-path": Refused(
        "Download the model to a folder, and change the files there."
    ),
    "--hf-token": Refused("Set the variable HF_TOKEN."),
    "--enable-lora --lora-modules --lora-paths": Refused("Merge the adapter into the weights."),
    "--cpu-offload-gb": Refused("Weights stay on the device. splitserve plan shows what fits."),
    "--watchdog-timeout": Refused("Use --rank-timeout, which bounds the time in one layer."),
    "--allow-credentials": Refused("Pages send the key in a header, which needs no cookies."),
    "--enable-trace": _switch("--otlp-traces-endpoint turns traces on."),
}

ROWS = [(tuple(names.split()), verdict) for names, verdict in _TABLE.items()]
VERDICTS = {name: verdict for names, verdict in ROWS for name in names}
