"""Groups of episodes for a trainer: collected, fed ahead, mixed from several envs, and recorded.

`collect` and `Feeder` decide when a group starts, and a `Mixer` from which env. Each env is a
`TrainingEnv`, as it is for the bridges in `trainers`.
"""
