"""A server's shape: what a user states, what the server says, and what follows. No I/O."""
