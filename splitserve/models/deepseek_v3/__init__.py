"""DeepSeek-V2, V3, R1 and Kimi-K2."""
