"""Memory and layout arithmetic. It needs only a model's config, and never imports torch."""
