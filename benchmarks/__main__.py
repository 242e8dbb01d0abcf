"""Every figure of docs/performance.md: `python -m benchmarks`."""

from benchmarks.parts import run_parts

failed = run_parts(
    {
        "Steps, layers and convolutions": ["benchmarks.ratios"],
        "A whole run": ["benchmarks.whole_run", "gtsrb_fast"],
        "Memory and scale": ["benchmarks.scaling"],
        "Start-up and latency": ["benchmarks.latency"],
    }
)
if failed:
    raise SystemExit(f"Failed: {'; '.join(failed)}.")
