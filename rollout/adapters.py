"""The adapters that ship with rollout, and their typed models."""

from rollout_envs.tools import CallTool, ListTools, ToolsAdapter, ToolsObservation

__all__ = ["CallTool", "ListTools", "ToolsAdapter", "ToolsObservation"]
