"""The `splitserve` command. Heavy imports wait until a command runs, so bad flags fail at once."""
