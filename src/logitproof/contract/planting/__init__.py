"""Plants every cause on every native family, and counts what `verify` makes of each."""
