"""How messages move: endpoints, auth, WebSocket, HTTP, dialects and errors.

Nothing here retries or queues. Users import from `rollout`.
"""
