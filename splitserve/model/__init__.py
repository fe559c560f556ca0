"""Configs, checkpoints and architectures. `config`, `cache_spec`, `checkpoint` and `hub` need no
torch, so a bad model is refused before anything slow is imported."""
