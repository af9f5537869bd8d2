"""What an env means: `Adapter`, one module per env, and the embedded envs."""
