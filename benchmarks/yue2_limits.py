"""YuE2 beyond the standard workload: the speed of its two sampled stages, and the peak memory of a six-minute song.

A device's peak cannot be reset, so each mode needs a process of its own. It prints one line of JSON.

    python benchmarks/yue2_limits.py sampling
    python benchmarks/yue2_limits.py saver     # bf16 with the memory saver
    python benchmarks/yue2_limits.py int8      # or int4; with all the weights on the device
"""

import argparse
import json
import statistics
import time
from dataclasses import replace
from typing import Any

from jaxaudio.models.registry import open_model
from jaxaudio.runtime.devices import device_name
from jaxaudio.runtime.memory import peak_memory
from jaxaudio.runtime.program import CompileTask, compile_all

MODES: dict[str, dict[str, Any]] = {
    "sampling": {},
    "saver": {"weights": "bf16", "memory_saver": True},
    "int8": {"weights": "int8", "memory_saver": False},
    "int4": {"weights": "int4", "memory_saver": False},
}


def peak_gib(model: Any) -> float:
    return round(peak_memory(model.device) / 2**30, 3)


def compile_seconds(model: Any) -> float:
    return sum(variant.compile_seconds for program in model.programs for variant in program.variants.values())


def tasks_for(model: Any, job: Any, tokens: int) -> list[CompileTask]:
    """Only the large programs that this one job runs."""
    recipe, capacities = model.recipe, model.ladders["capacity"]
    first, last = capacities.fit(job.input_tokens), capacities.fit(job.input_tokens + tokens + 1)
    tasks = list(recipe.prefiller.tasks(first))
    for capacity in capacities:
        if first <= capacity <= last:
            tasks += recipe.decoders["semantic"].tasks(1, capacity)
    return [*tasks, *recipe.acoustic.tasks(recipe.acoustic.rung(tokens), last), *recipe.codec.compile_tasks()]


def sampling(model: Any, score_tokens: int) -> dict[str, Any]:
    """Tokens a second, warm, from request to the stage's result, so the prompt's prefill is included."""
    lengths = {"min_tokens": score_tokens, "max_tokens": score_tokens}
    requests = {
        "plan": replace(model.workload(0), abc=None, abc_sampling=lengths, stop_after="plan"),
        "semantic": replace(model.workload(0), stop_after="semantic"),
    }
    model.load()
    figures = {}
    for stage, request in requests.items():
        seconds = []
        for _ in range(4):
            started = time.perf_counter()
            model.engine.run([job := model.prepare(request)])
            seconds.append(time.perf_counter() - started)
        speed = job.output_tokens / statistics.median(seconds[1:])
        figures[stage] = {"tokens": job.output_tokens, "tokens_per_second": speed}
    return figures


def long_song(model: Any, seconds: float, steps: int) -> dict[str, Any]:
    """Programs compile before the weights load, so that the compiler's trial buffers do not add to them."""
    job = model.prepare(replace(model.workload(0, seconds), steps=steps))
    compile_all(tasks_for(model, job, job.size.frames))
    peaks = {"compile": peak_gib(model)}
    model.load()
    peaks["load"] = peak_gib(model)
    compiling, started = compile_seconds(model), time.perf_counter()
    model.engine.add(job)
    while not job.done:
        stage = job.stage
        model.engine.step()
        peaks[job.stage if stage == "waiting" else stage] = peak_gib(model)
    if job.error:
        raise job.error
    return {
        "codes": len(job.result.codes),
        "steps": steps,
        "audio_seconds": job.result.audio.seconds,
        "seconds": time.perf_counter() - started,
        "stage_seconds": job.result.timing,
        "peak_gib": peak_gib(model),
        "peak_gib_so_far": peaks,
        "planned_gib": round(model.plan_for_size(job.size).peak / 2**30, 3),
        "of_which_compiling": compile_seconds(model) - compiling,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("--model", default="synthetic:yue2")
    parser.add_argument("--rungs")
    parser.add_argument("--tokens", type=int, default=1000, help="the score's length, when sampling")
    parser.add_argument("--seconds", type=float, default=360)
    parser.add_argument("--steps", type=int, default=32)
    arguments = parser.parse_args()
    model = open_model(arguments.model, batch_size=1, rungs=arguments.rungs, **MODES[arguments.mode])
    if arguments.mode == "sampling":
        figures = sampling(model, arguments.tokens)
    else:
        figures = long_song(model, arguments.seconds, arguments.steps)
    about = {"model": model.name, "device": device_name(model.device), "weights": model.weights}
    print(json.dumps({"mode": arguments.mode, **about, "codec_weights": model.codec_weights, **figures}))


if __name__ == "__main__":
    main()
