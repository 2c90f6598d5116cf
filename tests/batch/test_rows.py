"""What rows are made from: voice files, the pool of voices, and a model's fingerprint."""

import collections
import os
import pickle
import shutil
import subprocess
import sys

import jax
import pytest
from flax import nnx

from jaxaudio import JaxAudioError, load_networks
from jaxaudio.audio.shaping import Shaping
from jaxaudio.batch.input.manifest import Manifest
from jaxaudio.batch.input.model import describe_model, model_fingerprint
from jaxaudio.batch.input.rows import RowMaker
from jaxaudio.batch.input.voices import VoicePool
from jaxaudio.models.registry import open_model
from tests.batch.jobs import FEW_RUNGS, TINY
from tests.batch.manifests import model_named, parquet, prints, put, rows_of
from tests.support import PACKS, ROOT


def test_rows_that_share_a_voice_file_do_not_look_at_it_again(save, monkeypatch):
    voice = save("me.wav", b"sound")
    manifest = Manifest(save("a.csv", "text,voice\n" + "Hi.,me.wav\n" * 3))
    maker = RowMaker(describe_model(model_named("starter"), False), manifest.folder, Shaping(), 0, {})
    first, *others = manifest.read(maker.columns)
    maker.row(first)
    with monkeypatch.context() as patch:
        for call in ("stat", "lstat", "getcwd"):
            patch.delattr(os, call)
        found = [(maker.row(entry).request.voice, *maker.files_named(entry.values)) for entry in others]
    assert found == [(voice, voice)] * 2


_WITHOUT_JAX = """
import pickle, sys
jobs = pickle.load(sys.stdin.buffer)
rows = [[maker.row(entry) for entry in manifest.read(maker.columns)] for manifest, maker in jobs]
pickle.dump((rows, [name for name in ("jax", "flax", "scipy") if name in sys.modules]), sys.stdout.buffer)
"""


def test_another_process_makes_the_same_rows_without_jax(save, tmp_path):
    save("pool/a.wav", b"sound")
    speech = Manifest(save("a.parquet", parquet({"text": ["Hi."], "year": [1999]})), keep="year")
    songs = Manifest(save("a.csv", "style,lyrics\nfolk,la"))
    makers = [
        RowMaker(describe_model(model_named(model)), tmp_path, Shaping(loudness=-20), 3, settings, pool)
        for model, settings, pool in [
            ("cosyvoice3", {"lexicon": {"Hi": "Ho"}}, VoicePool(tmp_path / "pool")),
            ("yue2", {}, None),
        ]
    ]
    jobs = list(zip((speech, songs), makers, strict=True))
    command = [sys.executable, "-c", _WITHOUT_JAX]
    done = subprocess.run(command, input=pickle.dumps(jobs), stdout=subprocess.PIPE, cwd=ROOT, check=True)
    expected = [[maker.row(entry) for entry in manifest.read(maker.columns)] for manifest, maker in jobs]
    assert pickle.loads(done.stdout) == (expected, [])


def test_the_pool_gives_voices_and_transcripts_to_rows_that_have_none(save, tmp_path, bucket):
    files = {"a.WAV": "a", "a.TXT": "\ufeffWhat was\r\nsaid.\r\n", "sub/b.flac": "b", "notes.txt": "", "x.json": ""}
    for folder in (tmp_path / "pool", bucket):
        for name, content in (files | {"._a.wav": "", ".cache/c.wav": ""}).items():
            put(folder, name, content)
    path = save("a.csv", "id,text,voice\nown,Hi.,me.wav\n" + "".join(f"r{number},Hi.,\n" for number in range(12)))
    own, *rows = rows_of(path, voices=tmp_path / "pool", model="cosyvoice3")
    assert (own.voice_name, own.request.voice_text) == ("me.wav", None)
    drawn = {(row.voice_name, os.path.relpath(row.request.voice, tmp_path), row.request.voice_text) for row in rows}
    assert drawn == {("a.WAV", "pool/a.WAV", "What was said."), ("sub/b.flac", "pool/sub/b.flac", None)}
    assert prints(rows_of(path, voices=bucket, model="cosyvoice3")[1:]) == prints(rows)
    assert {row.request.voice_text for row in rows_of(path, voices=bucket)} == {None}


def test_a_draw_depends_on_the_id_and_seed_and_little_on_the_pool(bucket):
    def draws(seed=0):
        pool = VoicePool(bucket)
        return [pool.draw(seed, str(id)) for id in range(1000)]

    for number in range(9, 0, -1):
        put(bucket, f"{number}.wav", "")
    before = draws()
    assert before[:6] == ["5.wav", "2.wav", "6.wav", "1.wav", "9.wav", "2.wav"]  # stored results depend on these
    assert all(75 < count < 150 for count in collections.Counter(before).values())
    assert sum(map(str.__eq__, before, draws(seed=1))) < 150
    put(bucket, "0.wav", "")
    moved = [after for voice, after in zip(before, draws(), strict=True) if after != voice]
    assert set(moved) == {"0.wav"} and 70 < len(moved) < 130


def test_a_pool_that_cannot_be_used_gets_one_message(save, tmp_path):
    path = save("a.txt", "Hi.")
    for folder, cause in [(tmp_path, "holds no recordings"), (tmp_path / "none", "Cannot read"), (path, "Cannot read")]:
        with pytest.raises(JaxAudioError, match=cause):
            VoicePool(folder)
    voice = save("me.wav", "")
    with pytest.raises(JaxAudioError, match="output is inside"):
        VoicePool(tmp_path, tmp_path / "out")
    with pytest.raises(JaxAudioError, match="output is inside"):
        VoicePool("simplecache::memory://bucket/pool", "memory://bucket/pool/out")
    with pytest.raises(JaxAudioError, match="Leave out --voice"):
        rows_of(path, voices=tmp_path, voice=voice)
    with pytest.raises(JaxAudioError, match="makes songs"):
        rows_of(path, voices=tmp_path, model="yue2")


def test_a_models_fingerprint_follows_the_weights_that_it_is_given():
    networks, model = load_networks(TINY), open_model(TINY, weights="f32", rungs=FEW_RUNGS)
    plain = model_fingerprint(model)
    jax.tree.leaves(networks.lm, is_leaf=lambda node: isinstance(node, nnx.Variable))[0][...] += 1
    model.load(networks)
    edited = model_fingerprint(model)
    model.update(load_networks(TINY).lm)
    assert len({plain, edited, model_fingerprint(model)}) == 3
    model.update(networks)
    assert model_fingerprint(model) == edited


def test_a_pipelines_fingerprint_follows_its_language_model_when_another_vae_is_given(tmp_path):
    folder = shutil.copytree(PACKS / "yue2" / "tiny" / "checkpoint", tmp_path / "model")
    fingerprints = set()
    for weights in (b"first", b"second"):
        (folder / "YuE2-3B" / "model.safetensors").write_bytes(weights)
        fingerprints.add(model_fingerprint(open_model(folder, vae=folder / "YuE2-Vae")))
    assert len(fingerprints) == 2
