"""What counts as the same reply."""

import pytest

from rollout import EnvError, StepResult
from rollout.pool.journal import Journal
from rollout_transports.dialects import Dialect
from tests.support.scripted import observation


def difference(recorded, replayed, *volatile):
    dialect = Dialect()
    journal = Journal(dialect, volatile)
    journal.record(b"{}", dialect.parse("step", recorded.encode()), recorded.encode())
    return journal.difference(0, dialect.parse("step", replayed.encode()), replayed.encode())


@pytest.mark.parametrize("pad", [0, 2000], ids=["kept whole", "kept as digests"])
@pytest.mark.parametrize(
    ("one", "other", "volatile", "field"),
    [
        ({"a": 1, "b": [{"c": 1, "d": 2}]}, {"b": [{"d": 2, "c": 1}], "a": 1}, [], None),
        ({"a": 1}, {"a": "1"}, [], "a"),
        ({"a": 1}, {"a": True}, [], "a"),
        ({"a": -1}, {"a": -2}, [], "a"),
        ({"a": None}, {}, [], "a"),
        ({"a": {}}, {}, [], "a"),
        ({"a": {"b": 1}}, {"a.b": 1}, [], "a.b"),
        ({"a": {"t": 1, "b": 1}}, {"a": {"t": 2, "b": 2}}, ["a.t"], "a.b"),
        ({"t": 1, "a": {"t": 1}}, {"t": 2, "a": {"t": 2}}, ["t"], "a.t"),
        ({"runs": [{"t": 1, "ok": 1}]}, {"runs": [{"t": 2, "ok": 1}]}, ["runs.t"], None),
        ({"runs": [{"t": 1, "ok": 1}]}, {"runs": [{"t": 2, "ok": 0}]}, ["runs.t"], "runs"),
        ({"by": {"x": {"t": 1}}}, {"by": {"x": {"t": 2}}}, ["by.*.t"], None),
        ({"metadata": {"t": 1}}, {"metadata": {"t": 2}}, ["metadata.t"], None),
    ],
)
def test_observations(one, other, volatile, field, pad):
    one, other = (observation({**each, "pad": "x" * pad}) for each in (one, other))
    assert difference(one, other, *volatile) == field


@pytest.mark.parametrize(
    ("change", "field"),
    [({"reward": 0.5}, "reward"), ({"done": True}, "done"), ({"metadata": {"a": 1}}, "metadata")],
)
def test_the_envelope_counts_and_the_verdict_is_never_volatile(change, field):
    assert difference(observation(), observation(**change), "reward", "done") == field


def test_an_error_must_recur():
    journal = Journal(Dialect(), ())
    journal.record(b"{}", EnvError("", code="A", details={"message": "x"}), b"")
    assert journal.difference(0, EnvError("", code="A", details={"message": "x"}), b"") is None
    assert (
        journal.difference(0, EnvError("", code="B", details={"message": "x"}), b"") == "error.code"
    )
    assert (
        journal.difference(0, Dialect().parse("step", observation().encode()), b"x") == "error.code"
    )


def test_the_observations_metadata_does_not_hide_the_envelopes():
    one, other = (observation({"metadata": {}}, metadata={"a": n}) for n in (1, 2))
    assert (difference(one, other), difference(one, other, "metadata.a")) == ("metadata.a", None)


def test_a_replay_that_ends_where_the_original_was_cut_short_differs():
    journal = Journal(Dialect(), ())
    journal.record(b"{}", StepResult({}, 1, True, truncated=True), b"")
    assert journal.difference(0, StepResult({}, 1, True), b"{}") == "truncated"
