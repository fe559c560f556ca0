"""Text in and out: chat templates, the tokenizer, incremental decoding and stop strings."""
