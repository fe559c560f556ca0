"""The checkpoint of limits.py: as little model as can be, with a large vocabulary and context."""

import json
from itertools import product
from pathlib import Path
from string import ascii_lowercase

from limits_cases import CONTEXT, EOS, LONG_TOKEN, VOCABULARY
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

_MARKERS = [
    f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
]
# Like DeepSeek-V3.1's, this template writes tool calls, and drops the reasoning of earlier turns.
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ '' + m.content }}"
    "{% if 'tool_calls' in m %}<｜tool▁calls▁begin｜>{% for call in m.tool_calls %}"
    "<｜tool▁call▁begin｜>{{ call.function.name }}<｜tool▁sep｜>"
    "{{ call.function.arguments | tojson }}<｜tool▁call▁end｜>{% endfor %}<｜tool▁calls▁end｜>"
    "{% endif %}\n{% endfor %}{% if add_generation_prompt %}assistant{% endif %}"
)


def write_checkpoint(folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        "deepseek_v3",
        vocab_size=VOCABULARY,
        bos_token_id=0,
        eos_token_id=EOS,
        max_position_embeddings=CONTEXT,
        num_hidden_layers=1,
        first_k_dense_replace=1,
        hidden_size=16,
        intermediate_size=16,
        num_attention_heads=1,
        num_key_value_heads=1,
        q_lora_rank=None,
        kv_lora_rank=8,
        qk_rope_head_dim=8,
        qk_nope_head_dim=8,
        v_head_dim=8,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)  # type: ignore[no-untyped-call]
    _write_tokenizer(folder)


def _write_tokenizer(folder: Path) -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<bos>", "<eos>", LONG_TOKEN, *_MARKERS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = ["".join(letters) for letters in product(ascii_lowercase, repeat=3)]
    frequent = ["user", "assistant", "the fox ran "] * 100
    tokenizer.train_from_iterator([*words, *(f" {word}" for word in words), *frequent], trainer)
    # As a special token it would be a control marker, and would not stay whole in a message.
    tokenizer.add_tokens([AddedToken(LONG_TOKEN, special=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<bos>", "eos_token": "<eos>", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
