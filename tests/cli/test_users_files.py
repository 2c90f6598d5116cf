"""No command replaces one of its inputs, or removes a file that it did not write, however a path is spelt."""

import json
import os
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxaudio.models.registry import open_model
from tests.models.pocket_tts.folders import TINY, write_folder
from tests.models.yue2 import support as yue2
from tests.support import ROOT, run_command

SONG = {"style": "folk", "lyrics": "la", "cot": "off", "cfg_scale": 1, "force_seconds": 0.2, "steps": 2}
SPELLINGS = ["{}", "new/../{}", "here/{}", "down/../../{}", "new/../here/{}"]
ALIASES = {"soft.wav": "me.wav", "hard.wav": "me.wav"}


@pytest.fixture(scope="module")
def pocket(tmp_path_factory):
    """The folder of a model. Commands get it, and YuE2, loaded already, so that nothing compiles twice."""
    folder = write_folder(TINY, tmp_path_factory.mktemp("pocket") / "model")
    speaker = open_model(folder, weights="f32", rungs="batch=1,4 capacity=48,96 prefill=12").load()
    singer = open_model(yue2.TINY, weights="f32", rungs=yue2.RUNGS, vae_tile_frames=16).load()
    with pytest.MonkeyPatch.context() as patch:
        for model in (speaker, singer):
            patch.setattr(model, "load", lambda model=model: model)
            patch.setattr(model, "release", lambda: None)
        for module in ("cli.common", "cli.sing", "batch.job", "batch.workers.local"):
            patch.setattr(f"jaxaudio.{module}.open_model", lambda name, **_: singer if name == "yue2" else speaker)
        yield folder


def furnish(root, pocket):
    """A user's folder, whose files have the names that the commands use."""
    files = ["out/a.wav", "out/notes/progress.json", "out/notes/audio.flac", "out/notes/deep/diary.txt", "old.wav"]
    for name in [*files, "out/todo/progress.json", "out/plans/plan_manifest.json", "out/plans/plan.json", "a/b/c"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(json.dumps({"version": 1, "mine": name}))
    for seed, name in enumerate(["me.wav", "out/b.wav"]):
        soundfile.write(root / name, np.random.default_rng(seed).uniform(-0.3, 0.3, 12_000), 24_000)
    (root / "text.txt").write_text("Hello.")
    (root / "song.json").write_text(json.dumps(SONG))
    os.link(root / "me.wav", root / "hard.wav")
    for name, target in {"soft.wav": "me.wav", "here": ".", "down": "a/b", "model": pocket}.items():
        (root / name).symlink_to(target)


def contents(*folders):
    walked = [entry for folder in folders for entry in os.walk(folder)]
    paths = [Path(parent, name) for parent, subfolders, names in walked for name in subfolders + names]
    files = {path: path.read_bytes() for path in paths if path.is_file() and not path.is_symlink()}
    return files | {path: os.readlink(path) for path in paths if path.is_symlink()}


def spelt(*names):
    return st.builds(str.format, st.sampled_from(SPELLINGS), st.sampled_from(names))


FILES = spelt("me.wav", *ALIASES, "text.txt", "old.wav", "fresh.wav", "out", "out/b.wav", "model/model.safetensors")
FOLDERS = spelt("out", "out", "out/notes", "fresh", "a", "me.wav")
CLIPS = st.sampled_from(["me.wav", *ALIASES, "here/me.wav", "down/../../out/b.wav"])
IDS = st.sampled_from(["a", "b", "me", "notes", "todo", "plans", "song"])
COMMANDS = st.one_of(
    st.tuples(st.just("speak"), FILES, CLIPS),
    st.tuples(st.just("voice"), FILES, CLIPS),
    st.tuples(st.just("sing"), FOLDERS, IDS, st.sampled_from([(), ("--resume",), ("--stop-after", "plan")])),
    st.tuples(st.just("convert"), FOLDERS),
    st.tuples(st.just("batch speech"), FOLDERS | spelt("."), IDS, CLIPS, st.integers(0, 1)),
    st.tuples(st.just("batch songs"), FOLDERS, IDS, st.integers(0, 1)),
    st.tuples(st.just("edit"), st.sampled_from(["audio.flac", "latent.npy", "cover.png"])),
)


def command_line(kind, output, *rest):
    """The arguments, and the files that they name as inputs."""
    if kind == "speak":
        flags = ["-f", "text.txt", "--voice", *rest, "--format", "wav", "--force-seconds", 0.16]
        return ["speak", *flags, "-o", output], ["text.txt", *rest]
    if kind == "voice":
        return ["voice", *rest, "-o", output], rest
    if kind == "sing":
        return ["sing", "song.json", "--id", rest[0], *rest[1], "-o", output], ["song.json"]
    if kind == "convert":
        return ["convert", "model", "-o", output], []
    if kind == "batch speech":
        id, clip, seed = rest
        rows = [{"id": id, "text": "Hi."}, {"id": "last", "text": "Bye.", "voice": clip}]
        flags, inputs = ["--set", "force_seconds=0.16"], [clip]
    else:
        id, seed = rest
        rows, flags, inputs = [{"id": id, **SONG}], ["--model", "yue2"], []
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ["batch", "rows.jsonl", *flags, "--seed", seed, "-o", output], inputs


def edit_songs(root, name):
    """As a user would, between commands. Returns the files that are now theirs."""
    edited = {}
    for plan in root.rglob("prefix.npy"):
        edited[plan.with_name(name)] = content = f"my own {plan.with_name(name)}".encode()
        plan.with_name(name).write_bytes(content)
    return edited


@settings(max_examples=50)
@given(st.lists(COMMANDS, min_size=1, max_size=4))
@example([("speak", "new/../hard.wav", "soft.wav"), ("voice", "new/../me.wav", "me.wav")])
@example([("voice", "model/model.safetensors", "me.wav"), ("convert", "new/../out"), ("convert", "new/../fresh")])
@example([("sing", "new/../out", "notes", ()), ("sing", "out", "todo", ()), ("batch songs", "out", "notes", 0)])
@example([("batch speech", "new/../out", "b", "down/../../out/b.wav", 0)])
@example([("batch songs", "out", "song", 0), ("edit", "cover.png"), ("batch songs", "here/out", "song", 1)])
@example([("sing", "out", "a", ("--stop-after", "plan")), ("edit", "audio.flac"), ("sing", "out", "a", ("--resume",))])
def test_no_foreign_byte_changes(pocket, commands):
    with tempfile.TemporaryDirectory() as name, chdir(name):
        furnish(root := Path(name).resolve(), pocket)
        foreign = contents(root, pocket)
        for kind, output, *rest in commands:
            if kind == "edit":
                foreign |= edit_songs(root, output)
                continue
            arguments, inputs = command_line(kind, output, *rest)
            read = {Path(path).resolve() for path in inputs} | {pocket / "model.safetensors"}
            code = run_command(*arguments)
            now, target = contents(root, pocket), Path(output).resolve()
            if kind in ("speak", "voice") and target not in read and code == 0:
                foreign.pop(target, None)  # the file that the user named
            for path, content in list(foreign.items()):
                if now.get(path) != content:
                    # Only batch may move a file aside, and never one that it reads.
                    moved = [other for other in now.keys() - foreign.keys() if now[other] == content]
                    assert kind.startswith("batch") and path not in read and moved, f"{arguments} changed {path}"
                    foreign[moved[0]] = foreign.pop(path)


@pytest.fixture
def folder(pocket, tmp_path, monkeypatch):
    furnish(tmp_path, pocket)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("command", "made"),
    [
        (("speak", "new/../old.wav", "me.wav"), "old.wav"),
        (("voice", "down/../../old.wav", "me.wav"), "old.wav"),
        (("sing", "new/../out", "song", ()), "out/song/audio.flac"),
        (("convert", "here/fresh"), "fresh/jaxaudio.json"),
        (("batch speech", "here/out", "me", "me.wav", 0), "out/me.wav"),
        (("batch songs", "here/out", "song", 0), "out/song/audio.flac"),
    ],
)
def test_each_command_does_write_among_other_files(folder, command, made):
    before = contents(folder)
    assert run_command(*command_line(*command)[0]) == 0
    assert (folder / made).read_bytes() != before.get(folder / made)
    assert not (folder / "new").exists()


def test_an_earlier_output_in_the_models_folder_is_not_an_input(folder):
    for _ in range(2):
        assert run_command("speak", "Hi.", "--force-seconds", 0.16, "-o", "model/hi.wav") == 0
    (folder / "model/hi.wav").unlink()


@pytest.mark.parametrize(
    "arguments",
    [
        "speak Hello --voice me.wav -o me.wav",
        "speak Hello --voice soft.wav -o hard.wav",
        "speak -f text.txt --format wav -o here/text.txt",
        "voice me.wav -o new/../me.wav",
        "verify --model starter --voice me.wav --report new/../me.wav",
        "verify pack --only head_1 --report pack/pack.json",
        "bench --model pack --runs 1 --seconds 0.2 -o new/../pack/checkpoint/config.yaml",
        "bench --from out/roofline.png --plot out",
    ],
)
def test_an_output_that_is_an_input_is_refused(folder, capsys, arguments):
    shutil.copytree(TINY, "pack")
    shutil.copy(ROOT / "tests/study/bench_version_1.json", "out/roofline.png")
    before = contents(folder)
    assert run_command(*arguments.split()) == 2
    assert "which is an input" in capsys.readouterr().err
    assert contents(folder) == before
