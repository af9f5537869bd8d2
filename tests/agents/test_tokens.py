import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout import Decision, Episode, Step, UsageError, flatten

ENV, MODEL = st.integers(0, 99), st.integers(100, 199)
TURNS = st.lists(st.tuples(st.lists(ENV, min_size=1), st.lists(MODEL)), min_size=1, max_size=6)


def episode_of(turns, outcome="done", reward=1.0):
    episode, context = Episode({}, outcome=outcome, reward=reward), []
    for version, (shown, written) in enumerate(turns, 3):
        decision = Decision(
            {},
            prompt_ids=context + shown,
            completion_ids=written,
            logprobs=[-token for token in written],
            policy_version=version,
        )
        context = context + shown + written
        episode.steps.append(Step({}, {}, 0, False, decision=decision))
    return episode


def test_turns_join_with_a_last_one_that_made_no_step():
    episode = episode_of([([1, 2], [100]), ([3], [101, 102])])
    episode.last_decision = episode.steps.pop().decision
    record = flatten(episode)
    assert (record.prompt_ids, record.completion_ids) == ([1, 2], [100, 3, 101, 102])
    assert (record.mask, record.logprobs) == ([1, 0, 1, 1], [-100, 0, -101, -102])
    assert (record.reward, record.policy_version, record.clipped) == (1, 3, False)


@given(TURNS, st.none() | st.integers(1, 30))
def test_the_mask_marks_the_models_tokens_within_any_budget(turns, budget):
    record = flatten(episode_of(turns), episode_tokens=budget)
    whole = [token for shown, written in turns for token in shown + written]
    ids = record.prompt_ids + record.completion_ids
    assert ids == whole[: len(ids)]
    assert record.mask == [token >= 100 for token in record.completion_ids]
    assert record.logprobs == [-token * (token >= 100) for token in record.completion_ids]
    assert record.mask[-1:] != [0]
    allowed = whole[len(record.prompt_ids) :][:budget]
    assert len(record.completion_ids) <= len(allowed)
    assert sum(record.mask) == sum(token >= 100 for token in allowed)
    assert record.clipped == any(token >= 100 for token in whole[len(ids) :])


def test_a_lost_episode_has_nothing_to_train_on():
    record = flatten(episode_of([([1], [100, 101])], "lost", None))
    assert (record.mask, record.reward) == ([0, 0], None)
    assert flatten(Episode({}, outcome="lost")).completion_ids == []


def test_logprobs_are_all_or_none():
    episode = episode_of([([1], [100]), ([2], [101])])
    episode.steps[1].decision.logprobs = None
    assert flatten(episode).logprobs is None


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("prompt_ids", [1, 99, 2], "turn 2 does not begin"),
        ("completion_ids", None, "turn 2 has no tokens"),
        ("logprobs", [], "1 completion ids and 0 logprobs"),
    ],
)
def test_turns_that_do_not_add_up_are_refused(field, value, message):
    episode = episode_of([([1], [100]), ([2], [101])])
    setattr(episode.steps[1].decision, field, value)
    with pytest.raises(UsageError, match=message):
        flatten(episode)
