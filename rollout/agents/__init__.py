"""A model as a policy.

The `Agent` builds the `Chat` and reads the action. A model only answers a chat with a `Turn`:
`ServedModel` over HTTP, and `TokenModel` from token ids. `ModelPolicy` is the public face.
"""
