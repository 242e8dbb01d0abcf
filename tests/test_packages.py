"""What pyproject.toml asks for."""

import ast
import graphlib
import os
import sys
from importlib import metadata

import pytest
from packaging.utils import canonicalize_name

from tests.bounds import COLAB, EXTRAS, LOWEST, PROJECT, REQUIRED, ROOT, by_name

OURS = {"benchmarks", "capsjax", "results", "tests"}
OPTIONAL = {"huggingface-hub", "safetensors", "nibabel", "onnx", "onnxruntime", "pydicom"}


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


def test_no_files_import_each_other_even_lazily_or_for_types():
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "capsjax").rglob("*.py")
    }
    graph = graphlib.TopologicalSorter()
    for module, path in paths.items():
        imported = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                imported |= {name if name in paths else node.module for name in names}
        graph.add(module, *(imported & paths.keys()))
    graph.prepare()  # whose error names the circle


def on_the_set(name):
    is_other = os.environ.get("CAPSJAX_TEST_PACKAGES") != name
    return pytest.mark.skipif(is_other, reason=f"for `make test-{name}`")


def test_every_dependency_has_a_lower_bound_which_is_colabs_version():
    assert REQUIRED.keys() <= LOWEST.keys()
    differing = {name for name in LOWEST.keys() & COLAB.keys() if LOWEST[name] != COLAB[name]}
    assert differing == {"flax", "jax", "tifffile"}  # each at its last for Python 3.11


@pytest.mark.parametrize("python", ["3.12", "3.13", "3.14"])
def test_of_colabs_packages_only_flax_is_refused(python):
    asked = by_name(PROJECT["dependencies"], python_version=python)
    assert [x for x in asked.keys() & COLAB.keys() if COLAB[x] not in asked[x]] == ["flax"]
    # Python 3.11's Flax does not import on Colab's JAX either.
    assert LOWEST["flax"] not in asked["flax"]


@pytest.mark.parametrize(
    ("system", "machine", "package"),
    [
        ("linux", "x86_64", "tensorflow-cpu"),
        ("linux", "aarch64", "tensorflow"),
        ("darwin", "arm64", "tensorflow"),
    ],
)
def test_the_tensorflow_extra_names_the_build_that_has_a_wheel(system, machine, package):
    extra = PROJECT["optional-dependencies"]["tensorflow"]
    assert list(by_name(extra, sys_platform=system, platform_machine=machine)) == [package]


@pytest.mark.oldest
@on_the_set("oldest")
def test_the_oldest_set_is_the_lower_bounds_on_the_oldest_python():
    assert PROJECT["requires-python"] == ">={}.{}".format(*sys.version_info)
    assert {name: metadata.version(name) for name in LOWEST} == LOWEST


@pytest.mark.colab
@on_the_set("colab")
def test_installing_on_colab_replaces_flax_and_no_compiled_package():
    replaced = [name for name, version in COLAB.items() if metadata.version(name) != version]
    assert "flax" in replaced
    for name in replaced:
        assert "Root-Is-Purelib: true" in metadata.distribution(name).read_text("WHEEL"), name
