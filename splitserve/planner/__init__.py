"""Memory and layout arithmetic. It needs only a config, and never imports torch."""
