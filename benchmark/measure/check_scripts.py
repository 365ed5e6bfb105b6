"""Train every script briefly on a device: eagerly, compiled and, on CUDA, with --cuda-graphs. It exits 1 on a failure.

    python benchmark/measure/check_scripts.py --jobs 12 --output benchmark/results/gpu/scripts.json

In each mode a run that is stopped and resumed must end with the weights of a whole one, bit for bit. A compiled update
must not fall back to eager, and must move the weights as the eager one does.
"""

import argparse
import contextlib
import importlib
import json
import multiprocessing
import statistics
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch
from kill_cases import Case, all_cases

from cleanrl.tools.scripts import bundled_scripts

MODES = {"eager": ["--no-compile"], "compiled": ["--compile"], "graphs": ["--compile", "--cuda-graphs"]}
LEAST_COSINE = 0.95  # between the moves of compiled and eager weights; a wrong gradient gives far less

Weights = dict[str, torch.Tensor]


def train(case: Case, flags: list[str], folder: Path, share: float) -> Weights:
    """Begin or continue the run in `folder`, up to this share of the case's steps."""
    words = [word for word in case.command[1:] if not word.startswith("--compile=")]
    (budget,) = [int(word.partition("=")[2]) for word in words if word.startswith("--total-timesteps=")]
    words += [*flags, f"--run-dir={folder}", "--resume", f"--stop-steps={int(share * budget)}"]
    with folder.with_suffix(".log").open("a") as log, contextlib.redirect_stdout(log):
        status = importlib.import_module(f"cleanrl.{case.script}").main(words)
    if status:
        raise RuntimeError(f"it ended with status {status}")
    return torch.load(next(folder.rglob("model.pt")), weights_only=True)


def cosine_between(moves: Weights, other_moves: Weights) -> float:
    """The median over the tensors that moved, since a normalizer's count would outweigh all the rest."""
    cosines = [torch.cosine_similarity(moves[name], other_moves[name], dim=0, eps=0) for name in moves]
    return statistics.median(float(cosine.nan_to_num()) for cosine in cosines)


def check_mode(case: Case, flags: list[str], folder: Path) -> tuple[dict[str, Any], Weights]:
    """What was found, and how the weights moved after the stop."""
    stopped = train(case, flags, folder / "resumed", 1 / 4)
    resumed = train(case, flags, folder / "resumed", 1 / 3)
    whole = train(case, flags, folder / "whole", 1 / 3)
    records = [json.loads((folder / name / "meta.json").read_text())["speed"] for name in ["resumed", "whole"]]
    reasons = {update["reason"] for record in records for update in record["updates"] if update["mode"] == "eager"}
    found = {
        "resumes_exactly": all(resumed[name].equal(whole[name]) for name in whole),
        "fallbacks": sorted(reasons) if "--compile" in flags else [],
    }
    return found, {name: (whole[name].double() - stopped[name].double()).ravel() for name in whole}


def check_script(script: str, device: str) -> dict[str, dict[str, Any]]:
    (case,) = all_cases(f"^{script}$")
    case.settings["policy_checkpoints"] = False  # or TD7's saved policy would stand still in so short a run
    torch.backends.cudnn.allow_tf32 = False  # its rounding alone takes QDagger's cosine below 0.9
    modes = ["eager"]
    if importlib.import_module(f"cleanrl.{script}").COMPILE_FROM_STEPS is not None:
        modes += ["compiled", "graphs"] if device.startswith("cuda") else ["compiled"]
    findings: dict[str, dict[str, Any]] = {}
    eager_moves: Weights = {}
    for mode in modes:
        try:
            with tempfile.TemporaryDirectory() as folder:
                findings[mode], moves = check_mode(case, [*MODES[mode], f"--device={device}"], Path(folder))
            if mode == "eager":
                eager_moves = {name: move for name, move in moves.items() if move.any()}
            findings[mode]["cosine"] = round(cosine_between(eager_moves, moves), 5)
        except Exception as error:  # the other checks are still worth having
            print(f"{script}, {mode}:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
            findings[mode] = {"error": f"{type(error).__name__}: {error}"[:300]}
    return findings


def complaints(findings: dict[str, dict[str, Any]]) -> list[str]:
    found = []
    for mode, finding in findings.items():
        if "error" in finding:
            found.append(f"{mode}: {finding['error']}")
            continue
        found += [f"{mode}: fell back, because {reason}" for reason in finding["fallbacks"]]
        if not finding["resumes_exactly"]:
            found.append(f"{mode}: a resumed run ends with other weights")
        if finding["cosine"] < LEAST_COSINE:
            found.append(f"{mode}: cosine {finding['cosine']} with the eager weights' moves")
    return found


def main(words: list[str] | None = None) -> int:
    scripts = [path.stem for path in bundled_scripts()]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or cpu")
    parser.add_argument("--scripts", nargs="+", choices=scripts, default=scripts, metavar="NAME")
    parser.add_argument("--jobs", type=int, default=1, help="scripts at a time (default: 1)")
    parser.add_argument("--output", type=Path, help="a JSON file of what was found")
    options = parser.parse_args(words)

    found = {}
    # A process for each script, since an error on a GPU spoils all that its process does later.
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        checks = {pool.submit(check_script, script, options.device): script for script in options.scripts}
        for check in as_completed(checks):
            found[checks[check]] = check.result()
            print(f"{checks[check]}: {'; '.join(complaints(check.result())) or 'ok'}", flush=True)
            if options.output:
                options.output.parent.mkdir(parents=True, exist_ok=True)
                options.output.write_text(json.dumps(found, indent=1, sort_keys=True) + "\n")
    failures = sum(bool(complaints(findings)) for findings in found.values())
    print(f"{failures} of {len(found)} scripts failed.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
