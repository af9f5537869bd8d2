"""`rollout serve URL...`: a pool behind the standard protocol, for any OpenEnv client."""
