"""Text in and out: chat templates, the tokenizer, incremental decoding, parsers and grammars."""
