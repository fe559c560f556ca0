"""`splitserve bench` and its subcommands."""
