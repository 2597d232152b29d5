"""Language models: their loss against a small GPT's, and their costs.

python benchmarks/language.py losses input.txt lm "lm method=backprop" "lm head=goodness" --gpt
python benchmarks/language.py costs input.txt

`losses` trains each recipe, with any settings after its name, and prints its test loss over seeds.
`costs` measures peak memory at 16 blocks, the speed of generation, and two processes against one.
"""

import contextlib
import json
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
from measuring import (
    create_parser,
    format_mean_std,
    parse_train_seconds,
    read_memory_mb,
    run_python,
    run_train_command,
    time_interleaved,
)
from small_gpt import CONTEXT_LENGTH, SmallGpt, train_small_gpt

import fwdfwd
from fwdfwd.cli.parsing import parse_settings

DEEP_BLOCK_COUNT = 16
GENERATED_LENGTH = 400


def print_losses(arguments):
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    print("| Model | Test loss | Bits per byte | Windows of 256 | Of 64 | By block | Seconds |")
    print("|---" * 7 + "|")
    if arguments.gpt:
        text = arguments.text.read_text("utf-8")
        losses, seconds = zip(*(train_small_gpt(text, seed) for seed in seeds), strict=True)
        loss = format_mean_std(losses, 3)
        print(f"| Small GPT | | | | {loss} | | {format_mean_std(seconds, 1)} |", flush=True)
    for variant in arguments.variants:
        recipe, *assignments = variant.split()
        options = {"recipe": recipe, "device": arguments.device}
        options |= parse_settings(assignments)
        runs = [fwdfwd.train(arguments.text, seed=seed, **options) for seed in seeds]
        summaries = [run.summary for run in runs]
        cells = [
            format_mean_std([getattr(summary, key) for summary in summaries], 3)
            for key in ("test_loss", "test_bits_per_byte")
        ]
        for length in 256, CONTEXT_LENGTH:
            losses = [run.evaluate(arguments.text, context_length=length).loss for run in runs]
            cells.append(format_mean_std(losses, 3))
        by_block = zip(*(summary.layer_losses for summary in summaries), strict=True)
        cells.append(", ".join(f"{statistics.mean(losses):.3f}" for losses in by_block))
        cells.append(format_mean_std([summary.train_seconds for summary in summaries], 1))
        print(f"| {variant} |", " | ".join(cells), "|", flush=True)


def print_peak_memory(arguments):
    """Print the peak memory of building a deep network and taking three steps, in MB."""
    settings = json.loads(arguments.settings) | {"device": "cpu", "recipe": "lm", "epochs": 1}
    fwdfwd.train([arguments.text.read_text("utf-8")[:5000]], widths=[8], ngram_rows=8, **settings)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak, on Linux.
    baseline = read_memory_mb("VmHWM")

    def exit_after_three_steps(progress):
        if progress.step == 2:
            print(read_memory_mb("VmHWM") - baseline)
            raise SystemExit

    width = fwdfwd.recipes.load_recipe("lm")["corpus"]["widths"][0]
    widths = [width] * DEEP_BLOCK_COUNT
    fwdfwd.train(arguments.text, widths=widths, on_step=exit_after_three_steps, **settings)


def print_costs(arguments):
    for batch_settings in {}, {"batch_size": 4}:
        local, backprop = (
            measure_peak_memory(arguments.text, batch_settings | {"method": method})
            for method in ("blocks", "backprop")
        )
        print(
            f"Peak memory at {DEEP_BLOCK_COUNT} blocks {batch_settings}: {local:.0f} MB, against "
            f"{backprop:.0f} MB by backprop: {local / backprop:.2f}×",
            flush=True,
        )
    print_generation_speed(arguments.text)
    options = str(arguments.text), "--recipe=lm"
    for _ in range(arguments.rounds):
        one, two = (
            parse_train_seconds(run_train_command(*options, flag, OMP_NUM_THREADS="1"))
            for flag in ("--processes=1", "--processes=2")
        )
        print(f"One process {one:.1f} s, and two {two:.1f} s: {one / two:.2f}×", flush=True)


def measure_peak_memory(text, settings):
    """With this threshold, glibc returns each freed tensor to the system."""
    command = __file__, "memory", str(text), json.dumps(settings)
    return float(run_python(*command, MALLOC_MMAP_THRESHOLD_="65536").stdout)


def print_generation_speed(text):
    run = fwdfwd.train(text, recipe="lm", epochs=1, epoch_tokens=10_000, device="cpu")
    vocabulary_size = run.model.encoder.size
    context_length = run.settings.context_length
    generate = partial(run.generate_text, length=GENERATED_LENGTH)
    jobs = {
        "The same network, recomputing": partial(recompute_windows, run.model, context_length),
        "The small GPT, recomputing": partial(
            recompute_windows, SmallGpt(vocabulary_size), CONTEXT_LENGTH
        ),
        "generate_text": generate,
        "generate_text, 2 blocks": partial(generate, block_count=2),
    }
    all_seconds = time_interleaved(list(jobs.values()), 3)
    for name, seconds in zip(jobs, all_seconds, strict=True):
        speed = GENERATED_LENGTH / seconds
        print(f"{name}: {speed:,.0f} characters/s, {all_seconds[0] / seconds:.1f}×", flush=True)


@torch.no_grad()
def recompute_windows(model, context_length):
    """Generate as a plain loop does, after a prompt that fills the window."""
    window = torch.ones(1, context_length, dtype=torch.int64)
    for _ in range(GENERATED_LENGTH):
        token = torch.multinomial(model(window)[:, -1].softmax(1), 1)
        window = torch.cat([window[:, 1:], token], 1)


def main():
    parser = create_parser(__doc__)
    commands = parser.add_subparsers(required=True)

    def add_command(name, function):
        command = commands.add_parser(name)
        command.add_argument("text", type=lambda path: Path(path).absolute())
        command.set_defaults(run=function)
        return command

    losses = add_command("losses", print_losses)
    losses.add_argument("variants", nargs="*", metavar="'RECIPE KEY=VALUE ...'")
    losses.add_argument("--gpt", action="store_true", help="train the small GPT too")
    losses.add_argument("--seeds", type=int, default=3)
    losses.add_argument("--first-seed", type=int, default=0)
    losses.add_argument("--device", default="cpu")
    add_command("costs", print_costs).add_argument("--rounds", type=int, default=1)
    add_command("memory", print_peak_memory).add_argument("settings", help="as JSON, for costs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        arguments.run(arguments)


if __name__ == "__main__":
    main()
