"""Every option, declared once with its type, default and help.

Keywords, flags, the keys of a sweep file and the reference's tables all come from these models.
"""

# mypy: implicit-reexport
# ruff: noqa: F401

from .base import Options, accepts, require_counts, split_keywords
from .branch import BranchOptions
from .env import POOL_ONLY, EnvOptions, RetryPolicy, Timeouts
from .jobs import GateOptions, HarnessOptions, PolicyOptions, RunOptions, StorageOptions
from .model import ModelOptions, ServerOptions
from .play import EpisodeOptions, PlayOptions, ScoreOptions, TaskOptions
from .training import FeederOptions, GroupOptions
from .tree import Tree
