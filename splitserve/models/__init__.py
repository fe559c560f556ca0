"""One folder for each model family, and `layers` for what they share.

To add a family:

1. Make a folder for it. `llama` is the smallest example.
2. In its `config.py`, subclass `ModelConfig`. The subclass declares the attention's tensors, cache
   entries and memory. It must not import torch, because the planner reads it.
3. In its `model.py`, write a class that fits `decoder.Attention`, and a subclass of `Decoder` that
   names it as its `attention_class`.
4. Add one entry to `FAMILIES` in `registry.py`.

The checkpoint reader, the planner, the cache and the hand-off all work from those declarations.
"""
