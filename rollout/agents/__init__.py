"""A model as a policy.

The `Agent` has `Chats` build each request, from what the `Presenter` shows of the env, and reads
the action with its `Actions`. A model only answers with a `Turn`: `ServedModel` from messages, and
`TokenModel` from token ids. `ModelPolicy` is the public face.
"""
