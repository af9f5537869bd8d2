"""Agents on their vendors' own libraries. None of them imports rollout."""
