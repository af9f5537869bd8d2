"""The actions that every run of a check sends, so that only the env can make runs differ."""

from collections.abc import Sequence
from typing import Any

from rollout_envs.adapter import Adapter
from rollout_transports.errors import InvalidAction, UsageError
from rollout_transports.messages import StepResult, encode

from ..episodes.episode import Decision, EndEpisode, Episode, Policy, Step
from ..episodes.player import as_async
from .probe import Probe, Trial, reason


def script_of(actions: Sequence[Any], adapter: Adapter, steps: int) -> list[bytes]:
    """The actions in turn, round and round until there are `steps` of them."""
    bodies = [_body(action, adapter) for action in actions]
    count = max(steps, len(bodies)) if bodies else 0
    return [bodies[index % len(bodies)] for index in range(count)]


async def record(
    probe: Probe, trial: Trial, policy: Policy, episode: Episode, steps: int
) -> list[bytes]:
    """Let the policy play an episode that has been reset, and return what it sent."""
    run, choose = trial.run, as_async(policy)
    script: list[bytes] = []
    episode.first = run.latest
    while len(script) < steps and not run.over:
        try:
            choice = await choose(episode)
        except EndEpisode:
            break
        except Exception as error:  # the user's code
            raise UsageError(f"the policy raised {reason(error)}; fix it") from error
        action = choice.action if isinstance(choice, Decision) else choice
        script.append(_body(action, probe.adapter))
        await probe.step(trial, script[-1])
        if not isinstance(run.replies[-1], StepResult) or run.latest is None:
            break
        result = run.latest
        episode.steps.append(
            Step(action, result.observation, result.reward, result.done, result.metadata)
        )
    return script


def _body(action: Any, adapter: Adapter) -> bytes:
    try:
        return encode(adapter.action_payload(action))
    except Exception as error:  # an adapter is the user's code
        raise InvalidAction(
            f"an action cannot be sent ({reason(error)}); give JSON values that fit the env"
        ) from error
