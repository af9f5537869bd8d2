"""What adapters make of a model's text."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout import Adapter, InvalidAction
from rollout.adapters import (
    BenchmarkAdapter,
    CallTool,
    CodeFixerAdapter,
    CodeSenseiAdapter,
    CodeSenseiObservation,
    KernelAdapter,
    ListTools,
    MathAdapter,
    ToolsAdapter,
    ToolsObservation,
)

CODE = 'def f():\n    return {"code": 1}'
ALL = [
    KernelAdapter,
    CodeSenseiAdapter,
    BenchmarkAdapter,
    CodeFixerAdapter,
    MathAdapter,
    ToolsAdapter,
]


@pytest.mark.parametrize(
    "text",
    [
        f"```python\n{CODE}\n```",
        f"```\n{CODE}\n```",
        f"~~~Python\n{CODE}\n~~~",
        f"Here: ```python\n{CODE}```",
        f"```python\n{CODE}\n```".replace("\n", "\r\n"),
        f"Wrong:\n```python\npass\n```\nRight:\n```python\n{CODE}\n```",
        f"```python\n{CODE}\n```\nRun:\n```bash\npython f.py\n```\nIt prints:\n```\n1\n```",
        f"<think>\n```python\npass\n</think>\n```python\n{CODE}\n```",
        f"```python\n{CODE}",
        "1. Do this:\n   ```python\n   " + CODE.replace("\n", "\n   ") + "\n   ```",
        CODE,
        json.dumps({"code": CODE}),
        f"```json\n{json.dumps({'code': CODE})}\n```",
        f"```\n{json.dumps({'code': CODE})}\n```",
    ],
)
def test_code_is_found(text):
    assert KernelAdapter().parse(text).code == CODE


@given(st.text("ab`~ \n", max_size=30))
def test_rendered_code_is_parsed_back(inner):
    code, adapter = f"x = '''{inner}'''", CodeSenseiAdapter()
    shown = adapter.render(CodeSenseiObservation(current_code=code))
    parsed = adapter.parse(shown).proposed_fix
    assert parsed == code


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("text", ["", "I give up.", "```python\n```", '{"a": ' * 5000, '{"' * 5000])
def test_text_with_no_action_is_refused(kind, text):
    with pytest.raises(InvalidAction):
        kind().parse(text)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (KernelAdapter, '{"code": 5}'),
        (BenchmarkAdapter, '{"wait_seconds": -1}'),
        (CodeFixerAdapter, '{"payload": "x"}'),
        (ToolsAdapter, '{"tool_name": "a", "arguments": [1]}'),
        (ToolsAdapter, '{"name": "a", "arguments": "{oops"}'),
        (ToolsAdapter, '{"function": "a"}'),
    ],
)
def test_an_action_of_the_wrong_shape_is_refused(kind, text):
    with pytest.raises(InvalidAction):
        kind().parse(text)


def test_the_answer_is_found_after_any_number_of_formulas():
    text = '{"answer": 1}? ' + r"\frac{a}{b} " * 1000 + '{"answer": 2} x^{}'
    assert Adapter().parse(text) == {"answer": 2}


@pytest.mark.parametrize(
    "broken",
    [
        '{"arguments": {"name": "drop"}, "tool_name": find}',
        '{"tool_name": find, "arguments": {"name": "drop"}}',
        '{"tool_name": "find" "arguments": [\n    {"name": "drop"}]}',
    ],
)
def test_a_part_of_a_broken_object_is_no_action(broken):
    with pytest.raises(InvalidAction):
        ToolsAdapter().parse(broken)
    assert ToolsAdapter().parse(broken + ' I mean: {"name": "find"}').tool_name == "find"


def test_tool_calls_in_each_spelling():
    adapter, call = ToolsAdapter(), CallTool(tool_name="a", arguments={"x": 1})
    assert adapter.parse('{"type": "list_tools"}') == ListTools()
    assert adapter.parse(call.model_dump_json()) == call
    assert adapter.parse('{"name": "a", "arguments": "{\\"x\\": 1}"}') == call
    assert CallTool.from_openai({"function": {"name": "a", "arguments": ""}}).arguments == {}


@pytest.mark.parametrize(
    ("observation", "is_fault"),
    [
        ({"tool_name": "a", "error": {"error_type": "transport_error", "message": "down"}}, True),
        ({"tools": [], "metadata": {"error_type": "list_tools_failed", "error": "down"}}, True),
        ({"tool_name": "a", "error": {"error_type": "invalid_args", "message": "no"}}, False),
    ],
)
def test_only_broken_plumbing_is_a_tool_fault(observation, is_fault):
    assert bool(ToolsAdapter().fault(ToolsObservation(**observation))) == is_fault
