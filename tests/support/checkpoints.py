"""Tiny random checkpoints in the published format, and transformers as the judge of them.

torch and transformers take seconds to import, so each function imports them for itself. The
constants and `write_tokenizer` need neither.
"""

import functools
import json
import math
import re
import threading

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

# transformers patches its own classes while it loads, so only one thread may load at a time.
_LOADING = threading.Lock()

# A served logprob may differ from transformers' by this much.
TOLERANCE = 2e-3
VOCABULARY = 400
BOS = 0
EOS = 1
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ opening | default('') }}{% endif %}"
)
MARKERS = [
    "<think>",
    "</think>",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁sep｜>",
]
# These small templates behave as DeepSeek's do. Both leave the tools out. R1's pastes arguments in
# and always thinks, and V3.1's encodes them and thinks when asked.
_TURNS = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ '' + m.content }}"
    "{% if 'tool_calls' in m %}<｜tool▁calls▁begin｜>{% for call in m.tool_calls %}"
    "<｜tool▁call▁begin｜>CALL<｜tool▁call▁end｜>{% endfor %}<｜tool▁calls▁end｜>{% endif %};"
    "{% endfor %}{# </think> #}{% if add_generation_prompt %}[assistant]OPENING{% endif %}"
)
R1_TEMPLATE = _TURNS.replace("OPENING", "<think>\n").replace(
    "CALL",
    "function<｜tool▁sep｜>{{ call.function.name }}"
    "\n```json\n{{ '' + call.function.arguments }}\n```",
)
V3_1_TEMPLATE = _TURNS.replace("OPENING", "<think>{{ '' if thinking else '</think>' }}").replace(
    "CALL", "{{ call.function.name }}<｜tool▁sep｜>{{ call.function.arguments | tojson }}"
)
_FP8_BLOCK = 128
FP8_SETTINGS = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "quant_method": "fp8",
    "weight_block_size": [_FP8_BLOCK, _FP8_BLOCK],
}
_CORPUS = "the quick brown fox jumps over the lazy dog while prefill hands blocks to decode " * 4

# No vector width divides these sizes, and the weights are large enough for a wrong entry to show.
_SHARED = {
    "vocab_size": VOCABULARY,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "hidden_size": 72,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 81920,
    "initializer_range": 0.15,
    "tie_word_embeddings": False,
}
_MOE = {"moe_intermediate_size": 44, "n_routed_experts": 8, "num_experts_per_tok": 2}
_MLA = _MOE | {
    "intermediate_size": 104,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 88,
    "qk_rope_head_dim": 12,
    "qk_nope_head_dim": 10,
    "v_head_dim": 14,
}
_GQA = {"intermediate_size": 104, "num_attention_heads": 6, "num_key_value_heads": 2}
# With few indexer heads, entries would often tie at a score of zero.
_INDEXER = {"index_n_heads": 36, "index_head_dim": 22}


def yarn(mscale, mscale_all_dim=None):
    return {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 40.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": mscale,
        "mscale_all_dim": mscale_all_dim or mscale,
        "original_max_position_embeddings": 2048,
    }


KINDS = {
    "v3": _MLA
    | {
        "model_type": "deepseek_v3",
        "q_lora_rank": 40,
        "n_shared_experts": 1,
        "n_group": 2,
        "topk_group": 1,
        "routed_scaling_factor": 2.5,
        "rope_parameters": yarn(1.0),
    },
    "v2": _MLA
    | {
        "model_type": "deepseek_v2",
        "q_lora_rank": None,
        "n_shared_experts": 2,
        "topk_method": "greedy",
        "rope_parameters": yarn(0.707),
    },
    "v4": _MOE
    | _INDEXER
    | {
        "model_type": "deepseek_v4",
        "head_dim": 40,
        "qk_rope_head_dim": 10,
        "q_lora_rank": 40,
        "o_groups": 2,
        "o_lora_rank": 18,
        "sliding_window": 24,
        "index_topk": 9,
        "hc_mult": 3,
        "compress_ratios": [0, 4, 128, 4],
        "num_hash_layers": 2,
        "swiglu_limit": 1.5,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 16.0,
            "original_max_position_embeddings": 5120,
        },
    },
    "llama": _GQA
    | {
        "model_type": "llama",
        "head_dim": 14,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 512,
        },
    },
    "qwen2": _GQA | {"model_type": "qwen2", "tie_word_embeddings": True},
    "granite": _GQA
    | {
        "model_type": "granitemoe",
        "num_key_value_heads": 1,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "logits_scaling": 0.7,
        "attention_multiplier": 0.2,
    },
}
KINDS["v3.2"] = KINDS["v3"] | _INDEXER | {"model_type": "deepseek_v32", "index_topk": 24}
# In two pipeline stages, the second begins with a layer that reuses the first's selection.
KINDS["glm-5"] = KINDS["v3.2"] | {
    "model_type": "glm_moe_dsa",
    "indexer_types": ["full", "shared", "shared", "full"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
KINDS["qwen3"] = _GQA | {"model_type": "qwen3", "head_dim": 14}
KINDS["qwen3-moe"] = KINDS["qwen3"] | {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 44,
    "norm_topk_prob": True,
    "mlp_only_layers": [1],
}


# With these sizes the last FP8 blocks are ragged, and heads and shards begin inside blocks.
_RAGGED_FP8_SIZES = {
    "hidden_size": 320,
    "intermediate_size": 600,
    "moe_intermediate_size": 288,
    "kv_lora_rank": 160,
    "q_lora_rank": 192,
    "qk_nope_head_dim": 48,
    "v_head_dim": 56,
    "num_hidden_layers": 3,
    "initializer_range": 0.07,
}


def make_checkpoint(folder, kind="v3", seed=0, stored=None, shard_size="1GB", **changes):
    """`stored` is the files' dtype, bfloat16 by default. `changes` go into the config."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = _SHARED | KINDS[kind] | changes
    model_type = settings.pop("model_type")
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    _randomise_constants(model)
    model.to(stored or torch.bfloat16).save_pretrained(folder, max_shard_size=shard_size)
    write_tokenizer(folder)
    return folder


def _randomise_constants(model):
    """transformers starts these tensors at zero or one, which would hide a mistake in their use."""
    import torch

    for name, tensor in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            tensor.normal_(0, 0.05)
        elif name.endswith("norm.weight"):
            tensor.uniform_(0.7, 1.3)
        elif name.endswith(("bias", "sinks", "base", "scale")):
            tensor += torch.randn_like(tensor) * 0.3
        elif name.endswith("tid2eid"):
            scores = torch.rand(VOCABULARY, _MOE["n_routed_experts"])
            tensor.copy_(scores.topk(tensor.shape[1]).indices)


def write_tokenizer(folder, markers=(), template=TEMPLATE):
    """Writes a tokenizer that, like DeepSeek's, is byte-level, adds BOS and misnames its class."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<bos>", "<eos>", *markers],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "LlamaTokenizerFast",
        "bos_token": {"__type": "AddedToken", "content": "<bos>"},
        "eos_token": "<eos>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def make_fp8_checkpoints(folder, kind="v3"):
    """An FP8 checkpoint as DeepSeek publishes them, and the same weights expanded to float32."""
    import torch

    fp8 = make_checkpoint(folder / "fp8", kind, **_RAGGED_FP8_SIZES)
    expanded = make_checkpoint(folder / "expanded", kind, **_RAGGED_FP8_SIZES)
    tensors = read_tensors(fp8)
    widened = {name: tensor.float() for name, tensor in tensors.items()}
    projections = [name for name in tensors if re.search(r"(?<!weights)_proj|wq_b|wk", name)]
    for name in projections:
        scales = torch.rand(fp8_scale_shape(tensors[name])) * 0.004 + 0.002
        tensors[name], widened[name] = quantise_to_fp8(tensors[name], scales)
        tensors[f"{name}_scale_inv"] = scales
    write_tensors(fp8, tensors)
    write_tensors(expanded, widened)
    edit_config(fp8, quantization_config=FP8_SETTINGS)
    edit_config(expanded, dtype="float32")
    return fp8, expanded


def fp8_scale_shape(matrix):
    return [math.ceil(size / _FP8_BLOCK) for size in matrix.shape]


def quantise_to_fp8(matrix, block_scales):
    """Returns the FP8 values, and the float32 matrix that they and the scales stand for."""
    import torch

    rows, columns = matrix.shape
    scales = torch.kron(block_scales, torch.ones(_FP8_BLOCK, _FP8_BLOCK))[:rows, :columns]
    values = (matrix / scales).to(torch.float8_e4m3fn)
    return values, values.float() * scales


def read_tensors(folder):
    """Copies the tensors of an unsharded checkpoint, so that its file can be written again."""
    from safetensors.torch import load_file

    mapped = load_file(folder / "model.safetensors")
    return {name: tensor.clone() for name, tensor in mapped.items()}


def write_tensors(folder, tensors):
    from safetensors.torch import save_file

    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@functools.cache
def reference_model(folder):
    with _LOADING:
        import torch
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def reference_logprobs(folder, tokens, nudge=0):
    """Row i is transformers' distribution of the token after tokens[i].

    Each `nudge` shifts the gates' scores by other amounts under 1e-6. Where two experts tie to
    within rounding, either is right, and some nudge chooses the other.
    """
    import torch

    model = reference_model(folder)
    generator = torch.Generator().manual_seed(nudge)
    nudged_biases = {
        name: bias + 1e-6 * torch.rand(bias.shape, generator=generator)
        for name, bias in model.named_buffers()
        if nudge and name.endswith("e_score_correction_bias")
    }
    with torch.inference_mode():
        result = torch.func.functional_call(model, nudged_biases, torch.tensor([tokens]))
        return result.logits[0].log_softmax(-1)
