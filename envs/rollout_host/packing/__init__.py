"""Plays many sessions in one process, for a client that has asked for that.

A `pack` answers batches of requests. Each of its `members` has an env of its own, and its own
`random_state`. They cannot each have their own files, so `no_files` stops an env that writes some,
as `common_variables` stops one that keeps its state in globals.
`gym_member` plays by Gymnasium's rules, for the vector envs.
"""
