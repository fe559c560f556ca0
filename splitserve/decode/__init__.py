"""The decode service, which generates tokens, and guided decoding."""
