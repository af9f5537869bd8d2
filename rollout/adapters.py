"""The adapters that ship with rollout, and their typed models."""

from rollout_envs.benchmark import BenchmarkAction, BenchmarkAdapter, BenchmarkObservation
from rollout_envs.client import ClientAdapter
from rollout_envs.code_fixer import CodeFixerAction, CodeFixerAdapter, CodeFixerObservation
from rollout_envs.codesensei import (
    CodeSenseiAction,
    CodeSenseiAdapter,
    CodeSenseiObservation,
    CodeSenseiState,
)
from rollout_envs.kernel import KernelAction, KernelAdapter, KernelObservation, KernelState
from rollout_envs.math import MathAction, MathAdapter, MathObservation
from rollout_envs.tools import CallTool, ListTools, ToolsAdapter, ToolsObservation
from rollout_envs.typed import EnvState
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
