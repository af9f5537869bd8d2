"""Describes where a server's requests and replies keep their parts. This package does no I/O."""
