"""The host: serves an unmodified env, with a process for each session.

The `master` imports the env (`loading`), reads requests at the `door`, and forks the `workers`.
Each is a `session` that answers one `connection` from one env, with blocking I/O. It and the master
share a `board` in memory and a `control` line.
"""
