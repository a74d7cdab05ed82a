"""What `import boxaudit` offers: every name loads, is known to type checkers, and is documented."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import boxaudit

FUNCTIONS = [name for name in boxaudit.__all__ if inspect.isfunction(getattr(boxaudit, name))]
CLIENT_METHODS = [name for name, _ in inspect.getmembers(boxaudit.Client, inspect.isfunction) if name[0] != "_"]


def documented_parameters(docstring):
    """The names that have a description in the `Args:` section."""
    _, _, after_heading = docstring.partition("\nArgs:\n")
    section = re.split(r"(?m)^\S", after_heading)[0]
    return set(re.findall(r"(?m)^    \*{0,2}(\w+): +\S", section))


def assert_documented(function):
    docstring = inspect.getdoc(function)
    assert docstring
    assert documented_parameters(docstring) == set(inspect.signature(function).parameters) - {"self"}


@pytest.mark.parametrize("name", [*FUNCTIONS, "Client"])
def test_a_public_function_documents_each_of_its_parameters(name):
    assert_documented(getattr(boxaudit, name))


@pytest.mark.parametrize("name", CLIENT_METHODS)
def test_a_client_method_documents_each_of_its_parameters(name):
    assert_documented(getattr(boxaudit.Client, name))


def test_type_checkers_see_the_names_that_are_exported():
    tree = ast.parse(Path(boxaudit.__file__).read_text())
    (type_checking,) = [node for node in tree.body if isinstance(node, ast.If)]
    module_of = {alias.asname: node.module for node in type_checking.body for alias in node.names}
    assert module_of == boxaudit._MODULE_OF
    assert set(boxaudit.__all__) <= set(dir(boxaudit))


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, boxaudit; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).split()
    assert not {"boxaudit_engine", "httpx", "marshmallow", "numpy", "torch"} & set(modules)
