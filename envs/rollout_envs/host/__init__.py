"""The host: serves an unmodified env, with a process for each session.

The `master` imports the env (`loading`), accepts connections and forks. Each `worker` answers one
socket from one `instances.Instance`, with blocking I/O. They share a `board` and a `control` line.
"""
