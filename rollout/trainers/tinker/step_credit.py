"""Gives the tokens of each turn their own advantage in the cookbook's training data.

Tinker's loss takes an advantage for each token, but the cookbook spreads one over a trajectory, and
has no hook for that. Cutting a trajectory at its forks would train on its context many times over.
"""

from functools import cache, wraps
from typing import Any

import torch
from tinker import TensorData
from tinker_cookbook.rl import data_processing

ADVANTAGE = "step_advantage"
"""The key in a transition's `logs`."""


@cache
def install() -> None:
    """Have the cookbook use each transition's `ADVANTAGE`. Other trajectories stay as they are."""
    to_data = data_processing.trajectory_to_data

    @wraps(to_data)
    def trajectory_to_data(traj: Any, *args: Any, **kwargs: Any) -> Any:
        data = to_data(traj, *args, **kwargs)
        if any(ADVANTAGE in each.logs for each in traj.transitions):
            values = (each.logs[ADVANTAGE] for each in traj.transitions for _ in each.ac.tokens)
            for inputs in (datum.loss_fn_inputs for datum in data):
                mask = inputs["mask"].to_torch().tolist()
                own = [next(values) if is_written else 0.0 for is_written in mask]
                inputs["advantages"] = TensorData.from_torch(torch.tensor(own))
        return data

    data_processing.trajectory_to_data = trajectory_to_data
