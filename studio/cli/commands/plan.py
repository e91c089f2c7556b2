"""Estimate the memory, time and disk that a run will need, without downloading its weights."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from studio import jobs
from studio.cli import run_file
from studio.data.rows import counted
from studio.events import Monitor
from studio.files import format_bytes


def add_arguments(parser: ArgumentParser) -> None:
    run_file.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: Namespace, monitor: Monitor) -> None:
    from studio.runs.history import format_duration

    config = run_file.load(args.run_file, args, monitor)
    plan = jobs.plan(config, monitor)
    if args.json:
        print(json.dumps(asdict(plan), indent=2))
        return
    chosen = plan.chosen
    print(f"Model     {plan.parameters:,} parameters, {plan.trained_parameters:,} trained")
    print(
        f"Work      {counted(plan.examples, 'example')}, {counted(plan.steps, 'step')}, {plan.tokens:,} tokens"
    )
    print(f"Held out  {counted(plan.held_out, 'example')}. {plan.warning}".rstrip())
    for number, choice in enumerate(one for one in plan.choices if one.reason):
        print(f"{'' if number else 'Chosen':10}{choice}")
    print(f"Device    {chosen.label}")
    checkpointing = "on" if chosen.gradient_checkpointing else "off"
    print(
        f"Settings  {chosen.precision}, micro-batches of {chosen.micro_batch_tokens:,} tokens, checkpointing {checkpointing}"
    )
    verdict = "fits" if chosen.memory_bytes <= chosen.free_bytes else "does not fit"
    print(
        f"Memory    {format_bytes(chosen.memory_bytes)} of {format_bytes(chosen.free_bytes)} free: {verdict}"
    )
    for part, size in chosen.memory.items():
        print(f"            {part:26}{format_bytes(size):>10}")
    if chosen.offloading:
        print(f"Offload   {chosen.offloading}")
    if chosen.has_own_memory:
        for part, size in chosen.ram.items():
            print(f"            {part:26}{format_bytes(size):>10}")
    print(f"Time      roughly {format_duration(chosen.seconds)}")
    print(
        f"Disk      up to {format_bytes(plan.disk_bytes)} of weights and optimizer state, and {format_bytes(plan.download_bytes)} to download"
    )
    if not chosen.fits:
        print(f"{chosen.shortfall} To make it fit:")
        for offer in plan.offers:
            print(
                f"  {offer.label}: "
                + ", ".join(f"{key} = {json.dumps(value)}" for key, value in offer.changes.items())
            )
        print("  Choose a smaller model.")
