"""The manual's examples run, and its links and config keys exist."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import capsjax
from capsjax.cli import main, parse
from capsjax.cli.parsing import config_from
from capsjax.config import Config
from capsjax.config.validation import flatten, type_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings]


@pytest.fixture(scope="module")
def quickstart(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs") / "quickstart"
    main(["train", "--config=quickstart", "--config.train.max_steps=3", f"--workdir={folder}"])
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.stem)
def test_python_examples_run(page, quickstart, tmp_path, monkeypatch):
    shutil.copytree(quickstart, tmp_path / "runs" / "quickstart")
    monkeypatch.chdir(tmp_path)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8)).save(
        "cat.jpg"
    )
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        if block.startswith("# mine.py"):
            Path("mine.py").write_text(block)
        exec(compile(block, str(page), "exec"), namespace)


@each_page
def test_commands_parse_and_their_configs_are_valid(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for block in blocks(page, "sh"):
        lines = block.replace("\\\n", " ").replace("python train.py", "capsjax train")
        for command in re.findall(r"\bcapsjax (.*)", lines):
            options = parse(shlex.split(command, comments=True))
            if getattr(options, "config", None):
                assert isinstance(config_from(options), Config)


@each_page
def test_links_and_keys_exist(page):
    text = page.read_text()
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        assert (target := page.parent / (name or page.name)).exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
    for key in re.findall(r"(?:`|--config\.)((?:data|model|train)\.[a-z_.]+)[`=]", text):
        if not re.search(
            r"routing_options\.|\.(py|json|safetensors|jaxexport|onnx|augment\.?)$", key
        ):
            type_of(key)


def test_the_readme_repeats_only_figures_of_the_manual():
    pages = [(ROOT / f"docs/{name}.md").read_text() for name in ("results", "performance")]
    figures = re.findall(r"\d+\.\d+[x%]", (ROOT / "README.md").read_text())
    assert figures
    assert [figure for figure in figures if figure not in "".join(pages)] == []


def test_the_reference_is_that_of_the_docstrings():
    written = runpy.run_path(str(ROOT / "docs/reference.py"))["page"]()
    assert (ROOT / "docs/reference.md").read_text() == written, "Run python docs/reference.py"
    assert "`modified_routing(poses, weights, *, activations=None, " in written


def test_every_key_and_public_name_is_documented():
    configuration, api = ((ROOT / f"docs/{x}.md").read_text() for x in ("configuration", "api"))
    assert [key for key in flatten(Config()) if f"`{key}`" not in configuration] == []
    public = [*capsjax.__all__]
    for name in capsjax.__all__:
        public += getattr(getattr(capsjax, name), "__all__", [])
    assert [name for name in public if not re.search(rf"[`.]{name}\b", api)] == []


def test_every_building_block_of_the_api_page_exists():
    table = (ROOT / "docs/api.md").read_text().partition("## Building blocks")[2]
    rows = re.findall(r"^\| (?:\[?`capsjax\.(\w+)`\S* )?\| (.*`.*)", table, re.MULTILINE)
    assert len(rows) > 9
    module = None
    for name, cells in rows:
        module = getattr(capsjax, name) if name else module
        assert [x for x in re.findall(r" ?`(\w+)[`(]", cells) if not hasattr(module, x)] == []
