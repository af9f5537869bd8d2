"""A policy played by a model behind an OpenAI-compatible endpoint."""

from .policy import ModelPolicy

__all__ = ["ModelPolicy"]
