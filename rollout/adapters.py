"""The adapters that ship with rollout, and their typed models."""

from rollout_envs.adapters.adapter import EnvState
from rollout_envs.adapters.benchmark import BenchmarkAction, BenchmarkAdapter, BenchmarkObservation
from rollout_envs.adapters.client import ClientAdapter
from rollout_envs.adapters.code_fixer import CodeFixerAction, CodeFixerAdapter, CodeFixerObservation
from rollout_envs.adapters.codesensei import (
    CodeSenseiAction,
    CodeSenseiAdapter,
    CodeSenseiObservation,
    CodeSenseiState,
)
from rollout_envs.adapters.kernel import KernelAction, KernelAdapter, KernelObservation, KernelState
from rollout_envs.adapters.math import MathAction, MathAdapter, MathObservation
from rollout_envs.adapters.tools import CallTool, ListTools, ToolsAdapter, ToolsObservation
from rollout_transports.dialects import Dialect

__all__ = [
    "BenchmarkAction",
    "BenchmarkAdapter",
    "BenchmarkObservation",
    "CallTool",
    "ClientAdapter",
    "CodeFixerAction",
    "CodeFixerAdapter",
    "CodeFixerObservation",
    "CodeSenseiAction",
    "CodeSenseiAdapter",
    "CodeSenseiObservation",
    "CodeSenseiState",
    "Dialect",
    "EnvState",
    "KernelAction",
    "KernelAdapter",
    "KernelObservation",
    "KernelState",
    "ListTools",
    "MathAction",
    "MathAdapter",
    "MathObservation",
    "ToolsAdapter",
    "ToolsObservation",
]
