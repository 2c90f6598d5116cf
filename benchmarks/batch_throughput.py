"""How much of the engine's throughput a batch job keeps, from the manifest to WAV files, alone or in shards.

python benchmarks/batch_throughput.py --model synthetic:pocket-tts --rows 5000 --layouts files parquet
"""

import argparse
import json
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import jax

import jaxaudio
from jaxaudio.batch import run_batch
from jaxaudio.batch.records import LAYOUTS
from jaxaudio.runtime.devices import device_name


def plain_throughput(model: Any, repeats: int) -> float:
    """Times real time, for one full batch of the benchmark's request, to samples on the host."""
    requests = [model.workload(seed) for seed in range(model.batch_size)]
    speeds = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        seconds = sum(audio.seconds for audio in model.generate_batch(requests))
        speeds.append(seconds / (time.perf_counter() - started))
    return statistics.median(speeds[1:])


def write_manifest(path: Path, text: str, rows: int, shortest: float, longest: float) -> None:
    draw = random.Random(0)
    with path.open("w") as file:
        for number in range(rows):
            seconds = round(draw.uniform(shortest, longest), 2)
            print(json.dumps({"id": f"row{number}", "text": text, "force_seconds": seconds}), file=file)


def job_throughput(model: Any, manifest: Path, output: Path, layout: str) -> dict[str, Any]:
    compiled, marks = model.programs.compiled_count, []
    started, cpu_started = time.perf_counter(), time.process_time()
    summary = run_batch(
        manifest, output, model, layout=layout, on_progress=lambda now: marks.append((now.wall_seconds, now.made))
    )
    wall, cpu = time.perf_counter() - started, time.process_time() - cpu_started
    sizes = [path.stat().st_size for path in output.iterdir() if path.suffix in (".wav", ".parquet", ".tar")]
    if summary.made != summary.rows:
        raise SystemExit(f"{summary.made} of {summary.rows} rows were made: {summary.errors[:3]}")
    shutil.rmtree(output)
    return {
        "layout": layout,
        "times_real_time": summary.audio_seconds / wall,
        "wall_seconds": wall,
        "audio_seconds": summary.audio_seconds,
        "bytes": sum(sizes),
        "cpu_ms_per_row": 1000 * cpu / summary.rows,
        "seconds_to_read_manifest": marks[0][0],
        "seconds_to_first_file": next(seconds for seconds, made in marks if made),
        "padding": summary.padding,
        "programs_compiled": model.programs.compiled_count - compiled,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="synthetic:pocket-tts")
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--seconds", type=float, nargs=2, default=(2.0, 20.0), metavar=("SHORTEST", "LONGEST"))
    parser.add_argument("--repeats", type=int, default=3, help="of each measurement; the median is reported")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=["files"], help="they take turns")
    parser.add_argument("--batch-size", type=int, help="by default, the top rung that fits")
    parser.add_argument("--rungs")
    parser.add_argument("--folder", help="where the temporary folder goes; 5,000 rows take 2.6 GB")
    arguments = parser.parse_args()

    model = jaxaudio.load(arguments.model, batch_size=arguments.batch_size, rungs=arguments.rungs)
    model.warm_up()
    plain = plain_throughput(model, arguments.repeats)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        manifest = Path(folder, "rows.jsonl")
        write_manifest(manifest, model.workload(0).text, arguments.rows, *arguments.seconds)
        turns = arguments.layouts * arguments.repeats
        runs = [job_throughput(model, manifest, Path(folder, "out"), layout) for layout in turns]
    by_layout = {
        layout: statistics.median(run["times_real_time"] for run in runs if run["layout"] == layout)
        for layout in arguments.layouts
    }
    job = by_layout[arguments.layouts[0]]
    setting = {
        "model": model.name,
        "device": device_name(model.device),
        "cores": os.cpu_count(),
        "jax": jax.__version__,
    }
    sizes = {"batch_size": model.batch_size, "rows": arguments.rows, "seconds": arguments.seconds}
    speeds = {"plain_times_real_time": plain, "job_times_real_time": job, "ratio": job / plain, "by_layout": by_layout}
    print(json.dumps({**setting, **sizes, **speeds, "runs": runs}, indent=1))


if __name__ == "__main__":
    main()
