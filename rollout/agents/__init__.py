"""A language model as a policy.

`AgentBuilder` makes the `Agent` for evaluation and for every trainer. On each turn the agent builds
a chat from the episode, gets a reply from a `Model`, and reads an action in it. `ServedModel` is
sent messages, and `TokenModel` token ids. `ModelPolicy` is the public class for a served model.
"""
