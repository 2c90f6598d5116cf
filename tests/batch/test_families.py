import numpy as np
import pytest
import soundfile

from jaxaudio.batch import run_batch
from jaxaudio.models.registry import open_model
from jaxaudio.models.yue2.song import SongResult
from tests.batch.jobs import records_in, whole_seconds, write_manifest
from tests.models.cosyvoice3 import support as cosy
from tests.models.yue2 import support as yue


def test_songs_become_folders_that_resume_and_are_replaced_whole(tmp_path):
    model = open_model(yue.TINY, weights="f32", rungs=yue.RUNGS, vae_tile_frames=16, batch_size=1).load()
    rows = [{"id": id, "tags": "folk", "lyrics": "rain on the road"} for id in ("one", "two", "mine")]
    settings = {"cot": "off", "cfg_scale": 1, "force_seconds": 0.4, "steps": 2}
    out = tmp_path / "out"
    (out / "mine" / "notes").mkdir(parents=True)

    def run():
        how = {"format": "mp3", "sample_rate": 44_100, "settings": settings}
        summary = run_batch(write_manifest(tmp_path, rows), out, model, **how)
        return summary.made, summary.skipped, summary.failed

    assert run() == (2, 0, 1)
    assert (out / "mine" / "notes").is_dir()
    for record in records_in(out)[:2]:
        song = SongResult.load(out / record["path"])
        assert (song.request.seed, song.audio.seconds) == (record["seed"], record["seconds"])
        assert np.array_equal(song.codes, model.run(song.request).codes)
        copy = soundfile.info(out / record["path"] / "audio.mp3")
        assert (copy.channels, copy.samplerate, song.audio.sample_rate) == (2, 44_100, 48_000)
    rows[1]["stop_after"] = "semantic"
    assert run() == (1, 1, 1)
    assert SongResult.load(out / "two").stages == ("plan", "semantic")
    assert not list((out / "two").glob("audio.*"))


@pytest.mark.soak
def test_cosyvoice3_speaks_a_seed_tts_list(tmp_path):
    cosy.need_onnxruntime()
    cosy.clip(1.0).save(tmp_path / "clips" / "a.wav")
    (tmp_path / "meta.lst").write_text("u1|Hello there.|clips/a.wav|Go on.\nu2|Hello there.|clips/a.wav|Come in.\n")
    how = {"settings": {"force_seconds": 0.4, "normalize": False}, "rungs": cosy.RUNGS, "batch_size": 1}
    with pytest.warns(match="noise"):
        summary = run_batch(tmp_path / "meta.lst", tmp_path / "out", cosy.TINY, **how)
    assert (summary.made, summary.errors) == (2, [])
    assert [whole_seconds(tmp_path / "out" / name) for name in ("u1.wav", "u2.wav")] == [0.4, 0.4]
