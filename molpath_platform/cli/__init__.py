"""The `molpath` command: a module per command, which parses arguments and prints results."""
