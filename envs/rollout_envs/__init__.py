"""What an env means: `Adapter`, one module per env, and the builtin envs."""
