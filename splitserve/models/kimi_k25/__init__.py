"""The text model of Kimi-K2.5."""
