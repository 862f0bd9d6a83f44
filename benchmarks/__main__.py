"""Runs ethosc and its two peers on the same cases, then rewrites the page from what is stored."""

import argparse
import fnmatch
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import page, score
from benchmarks.environment import tflite_python
from benchmarks.flows import FLOWS
from benchmarks.store import RESULTS, Store
from benchmarks.targets import MAIN, TARGETS

ROOT = Path(__file__).parents[1]


def flow_names(text: str) -> list[str]:
    if unknown := set(text.split(",")) - set(FLOWS):
        raise argparse.ArgumentTypeError(f"no flow is called {', '.join(sorted(unknown))}")
    return text.split(",")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", default=["*"], help="case names, as globs")
    add("--flows", type=flow_names, default=list(FLOWS), help=f"some of {','.join(FLOWS)}")
    add("--target", choices=TARGETS, action="append", help="may be repeated (default: all)")
    add("--jobs", type=int, default=1, help="how many cases to run at once")
    add("--check", action="store_true", help="exit with 1 if ethosc falls short of a bar")
    add("--results", type=Path, default=RESULTS, help="the folder of stored results")
    add("--page", type=Path, default=ROOT / "docs" / "benchmarks.md", help="the page to write")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--timing", action="store_true", help="measure compile time and memory")
    mode.add_argument("--page-only", action="store_true", help="run nothing")
    return parser


def run_flows(args: argparse.Namespace) -> None:
    for flow in args.flows:
        for target in FLOWS[flow].targets:
            if target and args.target and target not in args.target:
                continue
            command = [
                tflite_python() if flow == "tflite" else sys.executable,
                "-m", "benchmarks.worker", flow, *args.patterns,
                f"--results={args.results.resolve()}", f"--jobs={args.jobs}",
                *([f"--target={target}"] if target else []),
            ]  # fmt: skip
            # The TFLite flow's environment has no ethosc, whose timing model measures every flow.
            paths = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
            subprocess.run(command, cwd=ROOT, env=environment, check=True)


def report(store: Store, targets: list[str], patterns: list[str]) -> int:
    """Prints where ethosc falls short, and returns how often."""
    short = 0
    for target in targets:
        field = [
            case
            for case in score.contests(store, target)
            if any(fnmatch.fnmatch(case.name, pattern) for pattern in patterns)
        ]
        lines, count = score.verdict(field, bars=target == MAIN and patterns == ["*"])
        print(f"\nethosc on {target}", *lines, sep="\n")
        short += count
    return short


def main(argv: list[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    # Threads do not survive a fork, and would make times depend on the number of cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    store = Store(args.results)
    if not args.page_only:
        # These import torch, which the page does without.
        from benchmarks import timing
        from benchmarks.cases import CASES

        known = [*CASES]
        if args.timing:
            known = [name for name in CASES if score.kind(name) == "networks"] + [*timing.PROBES]
        for pattern in args.patterns:
            if not fnmatch.filter(known, pattern):
                parser.error(f"no case matches {pattern}")
        if args.timing:
            timing.run(args.patterns, store)
        else:
            run_flows(args)
    page.write(store, args.page)
    print(f"Wrote {args.page}")
    if args.timing or not (args.check or "ethosc" in args.flows):
        return 0
    targets = args.target or [t for t in TARGETS if args.check or store.rows("ethosc", t)]
    short = report(store, targets, args.patterns)
    return int(args.check and short > 0)


if __name__ == "__main__":
    sys.exit(main())
