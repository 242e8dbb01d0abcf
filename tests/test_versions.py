"""A JAX and a Flax that do not import together."""

import os
import shlex
import subprocess
import sys

import pytest

from capsjax import CapsjaxError, versions
from tests.bounds import REQUIRED, ROOT, write_metadata
from tests.bounds import versions as bounds

# Prints what each statement raises. Python keeps no module whose import has failed.
TRY = """
import sys
for statement in sys.argv[1:]:
    try:
        exec(statement)
        print("works")
    except BaseException as error:
        print(type(error).__name__, repr(str(error))[1:-1])
"""


def outcomes(folder, broken, statements):
    (folder / f"{broken}.py").write_text("raise AttributeError('no\\nsuch name')")
    write_metadata(folder, flax="0.11.2", jax="0.11.1")
    path = {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
    command = [sys.executable, "-c", TRY, *statements]
    output = subprocess.check_output(command, cwd=folder, env=os.environ | path, text=True)
    return dict(zip(statements, output.splitlines(), strict=True))


def modules():
    paths = (path.relative_to(ROOT) for path in (ROOT / "capsjax").rglob("*.py"))
    names = (".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in paths)
    return sorted(name for name in names if name != "capsjax.__main__")


@pytest.mark.parametrize("broken", ["jax", "flax"])
def test_every_way_in_works_or_gives_the_line(broken, tmp_path):
    commands = ["train --config=quickstart", "predict run a.png", "report run", "compare run"]
    refused = [f"from capsjax.cli import main; main({x.split()})" for x in commands]
    refused += [f"import capsjax; capsjax.{x}" for x in ("train", "load", "export", "analysis")]
    refused += ["from capsjax import layers", "from capsjax.testing import check_routing"]
    found = outcomes(tmp_path, broken, [*refused, *(f"import {name}" for name in modules())])
    for statement, line in found.items():
        if statement in refused or line != "works":
            start = "SystemExit Error: " if "main(" in statement else "Broken"
            assert line.startswith(start), statement
            assert "jax 0.11.1 and flax 0.11.2" in line
            assert "AttributeError: no such name" in line
            assert " -m pip install " in line
    assert (found["import capsjax.routing"] == "works") == (broken == "flax")


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("installed", "jax"), [({}, "jax"), ({"jax_cuda13_plugin": "9.0"}, "jax[cuda13]")]
)
def test_the_command_asks_for_the_supported_pair(installed, jax, tmp_path, monkeypatch):
    write_metadata(tmp_path, **installed)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    with pytest.raises(ImportError) as raised:
        versions.ImportCheck().find_spec("capsjax.layers")
    assert isinstance(raised.value, CapsjaxError)
    lowest, highest = bounds(REQUIRED, ">="), bounds(REQUIRED, "<=")
    assert shlex.split(str(raised.value).rpartition(": ")[2]) == [
        *(sys.executable, "-m", "pip", "install"),
        f"{jax}>={lowest['jax']},<={highest['jax']}",
        f"flax=={lowest['flax']}",
    ]
