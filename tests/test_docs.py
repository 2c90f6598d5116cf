"""The manual's links resolve, its references are current, and its examples parse and run."""

import importlib.util
import json
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from itertools import pairwise
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
import typer.main
from markdown_it import MarkdownIt

import jaxaudio
from jaxaudio.cli import application
from jaxaudio.models import registry
from tests.support import PACKS, ROOT, examples, frozen_heap, optimising, run_command

REFERENCES = runpy.run_path(str(ROOT / "docs" / "references.py"))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
FOLDERS = ("benchmarks", "checkpoints/starter", "docs", "examples", "jaxaudio", "tests")
PAGES = sorted(
    path.relative_to(ROOT).as_posix()
    for path in [*ROOT.glob("*.md"), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.md"))]
)
# The starter's page trains a model, and the references hold signatures.
MANUAL = [page for page in PAGES if not re.match(r"checkpoints/|docs/(api|commands)", page)]
WITH_EXAMPLES = [page for page in MANUAL if examples(page, "sh") or examples(page, "python")]

PROGRAMS = "jaxaudio pip python python3 python3.11 pytest ruff mypy lint-imports git curl ray sbatch hf .ci/run"
# These need a cluster, a bucket, an accelerator, Rockchip's tools or upstream's checkout, so they are only parsed.
CANNOT_RUN = re.compile(r"^(serve|rknn) |--(ray|rknn|upstream) |--device [gt]pu|(s3|gs)://|/shared/")
# The Python examples of these pages run beside the tests of their subject, which check the results.
RUN_ELSEWHERE = ("docs/flax.md", "docs/numerics.md", "docs/server.md", "docs/text.md")
# In place of the values that a benchmark or a report is given.
SMALL_VALUES = {"--batch": "1", "--batch-size": "2", "--job": "2", "--runs": "1", "--steps": "2", "--seconds": "0.4"}
SMALL_VALUES |= {"--layers": "lm.0"}


def parsed(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them: in lower case, without punctuation, and numbered if they repeat."""
    tokens, found = parsed(page), []
    for opening, title in pairwise(tokens):
        if opening.type == "heading_open":
            name = re.sub(r"[^\w -]", "", "".join(part.content for part in title.children).lower()).replace(" ", "-")
            found.append(next(each for n in range(99) if (each := f"{name}-{n}" if n else name) not in found))
    return found


@pytest.mark.parametrize("page", PAGES)
def test_every_link_and_anchor_resolves(page):
    def resolves(link):
        name, _, anchor = unquote(link).partition("#")
        target = ((ROOT / page).parent / name).resolve() if name else ROOT / page
        return target.exists() and (not anchor or anchor in anchors(target))

    parts = [part for token in parsed(page) for part in token.children or ()]
    links = filter(None, (part.attrGet("href") or part.attrGet("src") for part in parts))
    assert [link for link in links if not link.startswith(("http:", "https:")) and not resolves(link)] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page for page in PAGES if page.startswith("docs/") and f"]({page})" not in readme] == []


def test_every_page_that_the_source_names_exists():
    named = {
        name
        for path in ROOT.glob("jaxaudio/**/*.py")
        for name in re.findall(r"docs/[\w-]+\.md", path.read_text("utf-8"))
    }
    assert named - set(PAGES) == set()


@pytest.mark.parametrize("page", REFERENCES["PAGES"])
def test_a_reference_is_current(page):
    written = (ROOT / "docs" / page).read_text(encoding="utf-8")
    assert written == REFERENCES["PAGES"][page](), "Run: python docs/references.py"


def test_the_api_reference_has_every_public_name():
    assert {name.lower() for name in jaxaudio.__all__} <= set(anchors("docs/api.md"))


def commands_in(script, folder):
    """Bash expands the script, and records each program's arguments in place of running it. It has no PATH."""
    record = 'record() { printf "%s\\0" "$@" >> "$RECORD"; printf "\\0" >> "$RECORD"; }\n'
    functions = "".join(f'function {name} {{ record {name} "$@"; }}\n' for name in PROGRAMS.split())
    script = re.sub(r"(^|&& )[\w.-]+/bin/", r"\1", script, flags=re.MULTILINE)
    (log := folder / ".commands").write_text("")
    variables = {"PATH": "/nowhere", "RECORD": str(log)}
    subprocess.run([shutil.which("bash"), "-ec", record + functions + script], cwd=folder, env=variables, check=True)
    for command in [line.split("\0") for line in log.read_text(encoding="utf-8").split("\0\0")[:-1]]:
        yield from commands_in(command[-1], folder) if command[0] == "sbatch" else [command]


def parameters_of(arguments):
    """What the real command line makes of them. It raises for an unknown flag or a bad value."""
    command, arguments = typer.main.get_command(application(arguments)), list(arguments)
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    return command.make_context("jaxaudio", arguments).params


@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_every_example_is_well_formed(page, tmp_path):
    for example in examples(page, "python"):
        compile(example, page, "exec")
    markers = {marker.partition(":")[0] for marker in PROJECT["tool"]["pytest"]["ini_options"]["markers"]}
    for program, *arguments in commands_in("".join(examples(page, "sh")), tmp_path):
        line = " ".join(arguments)
        if program == "jaxaudio":
            parameters_of(arguments)
        for extras in re.findall(r"\.\[(.*?)\]", line) if program == "pip" else ():
            assert set(extras.split(",")) <= PROJECT["project"]["optional-dependencies"].keys(), line
        assert set(re.findall(r"--group (\S+)", line)) <= PROJECT.get("dependency-groups", {}).keys(), line
        assert program != "pytest" or set(re.findall(r"-m (\S+)", line)) <= markers, line
        for path in arguments:
            assert not path.startswith(FOLDERS) or (ROOT / path).exists(), line


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_readmes_first_command_and_python_example_run(folder):
    (command,) = [command for command in commands_in(examples("README.md", "sh")[0], folder) if "speak" in command]
    assert run_command(*command[1:]) == 0
    exec(*examples("README.md", "python"), {})
    assert (folder / "ferry.wav").stat().st_size > 48_000 and (folder / "hello.wav").stat().st_size > 5000


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A small model for each published one: the starter with one more voice, and the tiny packs with short songs."""
    folder = tmp_path_factory.mktemp("models")
    pocket = shutil.copytree(ROOT / "jaxaudio" / "models" / "pocket_tts" / "starter", folder / "pocket")
    (pocket / "embeddings").mkdir()
    shutil.copy(pocket / "voice.safetensors", pocket / "embeddings" / "marius.safetensors")
    yue = shutil.copytree(PACKS / "yue2" / "tiny", folder / "yue")
    pipeline = json.loads((yue / "checkpoint" / "pipeline.json").read_text())
    for stage in ("abc", "semantic"):
        pipeline["generation_config"][stage] |= {"min_tokens": 8, "max_tokens": 8}
    (yue / "checkpoint" / "pipeline.json").write_text(json.dumps(pipeline))
    models = {"pocket-tts": pocket, "cosyvoice3": PACKS / "cosyvoice3" / "tiny", "yue2": yue}
    return lambda name: str(models.get(str(name).removeprefix("synthetic:").partition(":")[0], name))


@pytest.fixture
def users_files(folder, starter, stand_ins):
    """The files that the examples take for granted."""
    for name in ("jaxaudio", "benchmarks", "tests"):
        (folder / name).symlink_to(ROOT / name)
    for name in ("me.wav", "other.wav"):
        starter.generate("What I say in it.", seed=1).save(name)
    for name in ("chapter.txt", "lines.txt", "lyrics.txt"):
        (folder / name).write_text("Rain on the road.\n")
    (folder / "rows.csv").write_text("id,text\ngate,Shut the gate.\n")
    (folder / "request.json").write_text(json.dumps({"style": "folk", "lyrics": "Rain on the road"}))
    (folder / "my-conversion").symlink_to(stand_ins("pocket-tts"))


def scaled_down(arguments, stand_ins):
    """With small models and values, and one storage type of a list. A benchmark's process sees only its arguments."""
    for flag, value in pairwise(["", *arguments]):
        if flag in ("--model", "-m", "--reference"):
            yield stand_ins(value)
        elif flag.endswith("weights"):
            yield value.partition(",")[0]
        else:
            yield value if value == "none" else SMALL_VALUES.get(flag, value)
    if arguments[:1] == ["bench"]:
        yield from ["--no-stages", "--no-first-audio"] + ["--seconds", "0.4"] * ("--texts" not in arguments)
    if arguments[:1] == ["verify"]:  # its own tests run all the checks; at one length, the reports share programs
        yield from ("--only", "listen") if "--listen" in arguments else ("--seconds", "0.4")


@pytest.mark.peers
@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_every_example_runs(page, folder, users_files, stand_ins, monkeypatch):
    resolve, variables, done = registry.resolve, {}, set()
    monkeypatch.setattr(registry, "resolve", lambda name: resolve(stand_ins(name)))
    monkeypatch.setattr("jaxaudio.models.workloads._JOB_SECONDS", (0.4, 0.4))
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)  # or it reports each load to the hub
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", folder / "cache")
    if not importlib.util.find_spec("torchcodec"):  # datasets imports it even for a path
        monkeypatch.setitem(sys.modules, "torchcodec.encoders", SimpleNamespace(AudioEncoder=None))
    for block in (token for token in parsed(page) if token.type == "fence"):
        if block.info == "python" and page not in RUN_ELSEWHERE:
            exec(block.content, variables)
        for program, *arguments in commands_in(block.content, folder) if block.info == "sh" else ():
            line = " ".join(arguments := list(scaled_down(arguments, stand_ins)))
            if program == "jaxaudio" and not CANNOT_RUN.search(line) and line not in done:
                with optimising(arguments[0] not in ("verify", "bench")), frozen_heap():  # they compile much
                    assert run_command(*arguments) == 0, line
                done.add(line)


@pytest.mark.parametrize("family", registry.FAMILIES)
def test_a_model_lists_the_members_that_the_manual_describes_and_no_others(family):
    model, reference = registry.open_model(PACKS / family / "tiny"), (ROOT / "docs/api.md").read_text("utf-8")
    kind = "SpeechModel" if isinstance(model, jaxaudio.SpeechModel) else "YuE2"
    members = set(re.findall(rf"^#### {kind}\.(\w+)", reference, re.M))
    attributes = set(re.findall(r"`(\w+)`", reference.partition("it has the attributes")[2].partition("#")[0]))
    assert {name for name in dir(model) if name[0] != "_"} - {"backends_used"} == members | attributes
