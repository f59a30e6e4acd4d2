import inspect
import re

import pytest

from fastkern.runtime import registry
from scripts import api_reference


def public_callables():
    for module in api_reference.modules():
        for name in module.__all__:
            if callable(value := getattr(module, name)) and value.__name__ == name:
                yield pytest.param(value, id=name)
                for own_name, member in (
                    api_reference.members(value) if inspect.isclass(value) else ()
                ):
                    yield pytest.param(member, id=f"{name}.{own_name}")


@pytest.mark.parametrize("value", list(public_callables()))
def test_a_docstring_names_every_argument(value):
    assert value.__doc__
    parameters = api_reference.parameters(value) if callable(value) else []
    assert {parameter.name for parameter in parameters} <= set(re.findall(r"\w+", value.__doc__))


def test_the_page_lists_every_registered_op():
    page = api_reference.page()
    assert all(f"### `{entry.name.partition('.')[2]}(" in page for entry in registry.entries())
    assert "Args:" not in page
