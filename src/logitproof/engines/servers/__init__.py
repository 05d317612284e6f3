"""One adapter for each kind of running server. An adapter states what its server can give, and asks for it."""
