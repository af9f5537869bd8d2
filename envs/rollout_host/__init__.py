"""The host, which serves an unmodified env with a new process for each episode.

The `master` process imports the env and accepts connections. Its `supervisor` forks a process for
each session, usually from one of the `templates`, which have already built the env. That process
runs a `session`, which answers the client directly, so a step never involves the master.
`disks` gives each episode its own files, and `trials` finds out at start-up how the env behaves.
"""
