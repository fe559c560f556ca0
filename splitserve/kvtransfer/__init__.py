"""The hand-off of cache blocks: its protocol, and transports that only move bytes."""
