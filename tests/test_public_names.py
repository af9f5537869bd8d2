"""What is pinned here is promised. A line may gain optional arguments, and must never go."""

import dataclasses

import click
import pydantic
import pytest

import rollout
from tests.support.processes import ROOT
from tests.support.public_names import (
    CORE,
    REGENERATE,
    breaks,
    check,
    core,
    describe,
    of_command,
    regenerate,
)


def test_the_public_surface_is_the_pinned_one():
    check(CORE, core())


def test_the_reference_lists_every_name():
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert [name for name in rollout.__all__ if f"`{name}`" not in reference] == []


def pin(file, *lines):
    file.write_text("".join(f"{line}\n" for line in lines))
    return file


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("f(a)", "f(a, b=)"),
        ("f(a, *, b=)", "f(a, *, c=, b=)"),
        ("f(a, *, b, c=)", "f(a, *, c=, b)"),
        ("f(a)", "f(a=)"),
        ("f(a, *, b=)", "f(a, b=)"),
        ("f(a, /)", "f(a)"),
        ("f(a)", "f(a, *rest, **options)"),
        ("f(*args, **kwargs)", "f(*rest, b=, **options)"),
        ("m.Result", "m.Result(a)"),
    ],
)
def test_a_call_that_still_works_is_an_addition(old, new, tmp_path):
    with pytest.raises(AssertionError, match=f"additions.*{REGENERATE}") as caught:
        check(pin(tmp_path / "names", old), [new])
    assert str(caught.value).endswith(new)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("m.f()", "m.g()", "m.f is gone"),
        ("m run --out", "m load --out", "m run --out is gone"),
        ("f(a, b=)", "f(a)", "`b` is gone"),
        ("f(*, a=)", "f(*, b=)", "`a` is gone"),
        ("f(*, a=)", "f(**options)", "`a` is gone"),
        ("f(a)", "f(a, b)", "`b` is now required"),
        ("f(a)", "f(a, *, b)", "`b` is now required"),
        ("f(a=)", "f(a)", "`a` is now required"),
        ("f(a, b)", "f(b, a)", "`a` changed its position"),
        ("f(a, b=)", "f(a, c=, b=)", "`b` changed its position"),
        ("f(a, b=)", "f(a, *, b=)", "`b` can no longer be passed by position"),
        ("f(a)", "f(a, /)", "`a` can no longer be passed by name"),
        ("f(*rest)", "f()", "`*args` is gone"),
        ("f(*rest)", "f(a=, *rest)", "`*args` changed its position"),
        ("f(**options)", "f(*, a=)", "`**kwargs` is gone"),
        ("m.Pool.stats()", "m.Pool.stats", "can no longer be called"),
        ("m.Pool.size", "m.Pool.size()", "must now be called"),
    ],
)
def test_anything_else_is_a_broken_promise(old, new, said, tmp_path):
    with pytest.raises(AssertionError, match="promise is broken") as caught:
        check(pin(tmp_path / "names", old), [new, "m.added()"])
    assert said in str(caught.value)
    assert REGENERATE not in str(caught.value)


def test_a_new_name_is_an_addition_and_the_order_of_lines_is_nothing(tmp_path):
    file = pin(tmp_path / "names", "m.a", "m.b(x)")
    check(file, ["m.b(x)", "m.a"])
    with pytest.raises(AssertionError, match=r"additions.*\n  m run --new\n  m.c$"):
        check(file, ["m.c", "m.b(x)", "m.a", "m run --new"])


def test_flags_may_gain_spellings_and_commands_nothing_that_is_required():
    def lines(*parameters):
        return list(of_command(click.Group(commands=[click.Command("go", params=parameters)]), "m"))

    out, env = click.Option(["--out"]), click.Argument(["env"], nargs=-1)
    old = lines(env, out)
    assert breaks(old, lines(env, click.Option(["-o", "--out"]), click.Option(["--new"]))) == []
    assert breaks(old, lines(env)) == ["m go --out is gone"]
    assert breaks(old, lines(env, click.Option(["--out"], required=True))) == [
        "m go: `out` is now required"
    ]
    assert breaks(old, lines(click.Argument(["env"]), out)) == [
        "m go: `env` is now required",
        "m go: `*args` is gone",
    ]


def test_fields_are_arguments_too_unless_the_class_is_a_result():
    def lines(fields, **options):
        return list(describe("m.C", dataclasses.make_dataclass("C", fields, **options)))

    def model(**fields):
        return list(describe("m.C", pydantic.create_model("C", **fields)))

    assert "m.C: `a` changed its position" in breaks(lines("ab"), lines("ba"))
    assert breaks(lines("ab", kw_only=True), lines("cba", kw_only=True)) == []
    assert breaks(lines("ab", kw_only=True), lines("a", kw_only=True)) == ["m.C.b is gone"]
    assert breaks(model(), model(a=(int, 0), b=(int, ...))) == ["m.C: `b` is now required"]


def test_a_member_may_move_to_a_base_class():
    def lines(*bases, **members):
        return describe("m.C", type("C", bases, {"__module__": "rollout", **members}))

    base = type("Base", (), {"__module__": "rollout_envs.x", "go": lambda self, a: None})
    assert set(lines(go=lambda self, a: None)) == set(lines(base)) > {"m.C.go(a)"}


def test_regenerating_pins_additions_and_drops_nothing(tmp_path):
    one, two = pin(tmp_path / "one", "m.f(a)"), pin(tmp_path / "two", "m.g()", "m.h()")
    with pytest.raises(SystemExit, match=r"(?s)Nothing was written.*m\.h is gone"):
        regenerate({one: ["m.f(a, b=)"], two: ["m.g()"]})
    assert (one.read_text(), two.read_text()) == ("m.f(a)\n", "m.g()\nm.h()\n")
    regenerate({one: ["m.f(a, b=)"], two: ["m.h()", "m.g()", "m.e"]})
    assert (one.read_text(), two.read_text()) == ("m.f(a, b=)\n", "m.e\nm.g()\nm.h()\n")
