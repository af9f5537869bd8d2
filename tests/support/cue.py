"""Names for the cue env's server that cost nothing to import."""

APP = "tests.support.cue_env:app"
ADAPTER = "rollout_envs.builtin.cue:CueAdapter"
