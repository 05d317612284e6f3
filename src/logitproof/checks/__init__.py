"""One job each, returning a Result."""
