"""Every figure of docs/performance.md: `python -m benchmarks`."""

from benchmarks.parts import run_parts

failed = run_parts(
    {
        "Training steps": ["benchmarks.step"],
        "A whole run": ["benchmarks.whole_run", "gtsrb_fast"],
        "Convolutions": ["benchmarks.convolution"],
        "Routing layers": ["benchmarks.routing_layers", "--reuse-memory"],
        "A routing of your own": ["benchmarks.own_routing"],
        "Hollósi et al.'s Figure 25": ["benchmarks.datasets"],
        "Memory and scale": ["benchmarks.scaling"],
        "Start-up and latency": ["benchmarks.latency"],
    }
)
if failed:
    raise SystemExit(f"Failed: {'; '.join(failed)}.")
