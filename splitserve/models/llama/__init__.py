"""Llama, Qwen2 and GraniteMoE."""
