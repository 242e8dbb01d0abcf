"""What pyproject.toml asks for."""

import ast
import os
import sys
from importlib import metadata

import pytest
from packaging.utils import canonicalize_name

from tests.bounds import COLAB, EXTRAS, LOWEST, REQUIRED, ROOT

OURS = {"benchmarks", "capsjax", "results", "tests"}
OPTIONAL = {"huggingface-hub", "safetensors", "onnx", "onnxruntime"}


def imported_packages(*folders):
    files = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    modules = set()
    for node in (node for path in files for node in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module)
    tops = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names - OURS
    owners = metadata.packages_distributions()
    return {canonicalize_name(owners.get(name, [name])[0]) for name in tops}


def test_every_imported_package_is_declared():
    assert imported_packages("capsjax", "configs") - REQUIRED.keys() == OPTIONAL
    assert imported_packages(*OURS) <= REQUIRED.keys() | EXTRAS.keys()


def test_every_dependency_has_a_lower_bound_and_colab_meets_it():
    assert REQUIRED.keys() <= LOWEST.keys()
    shared = LOWEST.keys() & COLAB.keys() - {"tensorflow-metadata"}  # see pyproject.toml
    assert {name: LOWEST[name] for name in shared} == {name: COLAB[name] for name in shared}


@pytest.mark.oldest
@pytest.mark.skipif("CAPSJAX_TEST_OLDEST" not in os.environ, reason="for `make test-oldest`")
def test_the_oldest_set_is_the_lower_bounds_and_colabs_compiled_packages():
    assert {name: metadata.version(name) for name in LOWEST} == LOWEST
    for name in (name for name, version in COLAB.items() if metadata.version(name) != version):
        assert "Root-Is-Purelib: true" in metadata.distribution(name).read_text("WHEEL"), name
