import json
import os
import random
import time

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
from safetensors.numpy import save_file

from jaxaudio import Audio
from jaxaudio.batch import Summary, job, run_batch
from jaxaudio.models.base import Model
from jaxaudio.models.registry import open_model
from tests.batch.jobs import (
    TINY,
    TINY_FLAGS,
    assert_complete,
    records_in,
    seeds_in,
    short_rows,
    stamps_in,
    start_command,
    wait_for_files,
    whole_seconds,
    write_manifest,
)
from tests.support import PACKS, SENTENCES, run_command


def test_a_bad_row_gives_exit_code_1_and_a_summary(tmp_path, capsys):
    (tmp_path / "lines.txt").write_text("Go on.\n?!\n")
    flags = ["-o", tmp_path / "out", *TINY_FLAGS, "--batch-size", 2, "--set", "force_seconds=0.4", "--json"]
    assert run_command("batch", tmp_path / "lines.txt", *flags) == 1
    said = capsys.readouterr()
    assert all(part in said.err for part in ("Line 2:", "1 made", "on padding", "audio is noise"))
    assert json.loads(said.out)["audio_seconds"] == whole_seconds(tmp_path / "out" / "1.wav") == 0.4


def test_ctrl_c_says_where_the_job_stands(tmp_path, capsys, monkeypatch):
    def interrupted(*arguments, on_progress, **how):
        on_progress(Summary(rows=600, total=1000, made=40, skipped=500, failed=2))
        raise KeyboardInterrupt

    monkeypatch.setattr("jaxaudio.cli.batch.run_batch", interrupted)
    assert run_command("batch", "rows.csv", "-o", tmp_path) == 130
    said = " ".join(capsys.readouterr().err.split())
    assert "Stopped at 542 of 1,000 rows: 40 made, 500 already done, 2 failed. Run the same command again" in said


def test_the_flags_for_data_sets_reach_the_job(tmp_path, out):
    (tmp_path / "rows.csv").write_text("name,sentence,topic\na,Go on.,sea\nb,Come in.,land\n")
    flags = ["--column", "text=sentence", "--column", "id=name", "--keep", "topic", "--set", "force_seconds=0.16"]
    flags += ["--voices", TINY / "checkpoint" / "embeddings", "--layout", "parquet", "--rows-per-file", 1]
    assert run_command("batch", tmp_path / "rows.csv", "-o", out, *TINY_FLAGS, "--batch-size", 2, *flags) == 0
    rows = [row for shard in out.glob("*.parquet") for row in pq.read_table(shard).to_pylist()]
    assert sorted((row["id"], row["text"], row["topic"]) for row in rows) == [
        ("a", "Go on.", "sea"),
        ("b", "Come in.", "land"),
    ]
    assert len(list(out.glob("*.parquet"))) == 2
    assert all(record["voice"].endswith(".safetensors") for record in records_in(out))


def test_the_flags_of_sing_reach_the_model(tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(job, "open_model", lambda *name, **how: opened.append(open_model(*name, **how)) or opened[0])
    factors = {"lora_A": np.ones((4, 48), np.float32), "lora_B": np.ones((32, 4), np.float32)}
    adapter = tmp_path / "adapter.safetensors"
    save_file({f"layers.0.nar_self_attn.k_proj.{name}": values for name, values in factors.items()}, adapter)
    manifest = write_manifest(tmp_path, [{"style": "folk", "lyrics": "rain"}])
    flags = ["-m", PACKS / "yue2" / "tiny", "--lora", f"{adapter}:0.5", "--memory-saver", "--vae-tile-frames", 16]
    assert run_command("batch", manifest, *flags, "--dry-run") == 0
    options = opened[0].options
    assert (options.lora, options.memory_saver, options.vae_tile_frames) == ({str(adapter): 0.5}, True, 16)


def test_a_dry_run_checks_every_row_without_weights_or_files(tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(Model, "load")
    rows = [{"text": "Hi."}, {"text": "Hi.", "voice": "nobody"}, {"text": "Hi.", "instruct": "Shout."}]
    assert (
        run_command("batch", write_manifest(tmp_path, rows), "-o", tmp_path / "out", "-m", "starter", "--dry-run") == 1
    )
    said = capsys.readouterr().err
    assert all(part in said for part in ("Line 2: The voice", "Line 3: starter has no setting", "1 good, 2 bad"))
    assert run_command("batch", write_manifest(tmp_path, rows[:1]), "-m", "starter", "--dry-run") == 0
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.csv -o out", "Cannot read missing.csv"),
        ("empty.txt -o out", "has no rows"),
        ("rows.jsonl", "Give the folder"),
        ("rows.jsonl -o rows.jsonl", "Cannot write to"),
        ("rows.jsonl -o out --format aiff", "one of wav, pcm, flac, mp3"),
        ("rows.jsonl -o out --set speed", "NAME=VALUE"),
        ("rows.jsonl -o out --voice nobody", "neither a file nor a voice"),
        ("rows.jsonl -o out --device cpu:0,cpu:99", "no device 'cpu:99'"),
        ("rows.jsonl -o out --memory 1MB", "of memory"),
    ],
)
def test_a_mistake_that_is_no_rows_gives_exit_code_2(tmp_path, capsys, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    write_manifest(tmp_path, short_rows(1))
    (tmp_path / "empty.txt").write_text("\n")
    assert run_command("batch", *arguments.split(), "-m", "starter") == 2
    assert cause in capsys.readouterr().err


@pytest.mark.soak
def test_four_devices_make_every_row_with_the_seeds_of_one(tiny, tmp_path):
    rows = short_rows(60)
    manifest = write_manifest(tmp_path, rows)
    four = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    process = start_command(manifest, "-o", tmp_path / "four", *TINY_FLAGS, "--json", env=four)
    workers = json.loads(process.communicate()[0])["workers"]
    assert sorted(name for name, made in workers.items() if made) == ["cpu:0", "cpu:1", "cpu:2", "cpu:3"]
    assert_complete(tmp_path / "four", rows)
    run_batch(manifest, tmp_path / "one", tiny)
    assert seeds_in(tmp_path / "four") == seeds_in(tmp_path / "one")


def finish_despite_kills(rows, folder, flags):
    out, draw, seen = folder / "out", random.Random(0), {}
    arguments = [write_manifest(folder, rows), "-o", out, *flags]
    for third in range(3):
        with start_command(*arguments) as process:
            wait_for_files(process, out, max(len(seen) + 1, int(len(rows) * (third + draw.random()) / 4)))
            time.sleep(draw.uniform(0, 0.03))
            process.kill()
        assert all(map(whole_seconds, out.glob("*.wav")))
        assert len(seen) < len(stamps_in(out)) < len(rows)
        seen = stamps_in(out) | seen
    with start_command(*arguments) as process:
        assert process.wait() == 0
    assert_complete(out, rows)
    assert seen.items() < stamps_in(out).items(), "a file was written twice"
    return out


@pytest.mark.soak
def test_three_kills_lose_nothing_and_repeat_nothing(tmp_path):
    finish_despite_kills(short_rows(500), tmp_path, TINY_FLAGS)


@pytest.mark.peers
def test_the_starters_rows_are_understood_after_three_kills(tmp_path):
    from tests.hearing import joined_word_error_rate

    count = int(os.environ.get("JAXAUDIO_BATCH_ROWS", 40))
    rows = [{"id": f"r{number}", "text": SENTENCES[number % len(SENTENCES)]} for number in range(count)]
    out = finish_despite_kills(rows, tmp_path, ["--model", "starter", "--rungs", "batch=4 capacity=320 prefill=40"])
    sample = random.Random(0).sample(list(zip(rows, records_in(out), strict=True)), min(count // 2, 40))
    audios = {row["text"]: Audio(*soundfile.read(out / made["path"], dtype="float32")) for row, made in sample}
    error = joined_word_error_rate(list(audios), audios.values())
    print(f"word error on {len(audios)} of {count} rows: {error:.2%}")
    assert error <= 0.05
