"""`make test-deep`: run every property with fresh draws, round after round, until the time is up."""

import argparse
import secrets
import shlex
import subprocess
import sys
import time

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--minutes", type=float, default=30, help="after which no test starts (default: %(default)s)")
parser.add_argument("--seed", type=int, default=secrets.randbits(31), help="of the first round (default: random)")
parser.add_argument("--gpu", action="store_true", help="run the GPU's properties")
parser.add_argument("--workers", default="2")

if __name__ == "__main__":
    args = parser.parse_args()
    until, seed = time.time() + 60 * args.minutes, args.seed
    marks = "hypothesis and gpu" if args.gpu else "hypothesis and not gpu and not real_model"
    while time.time() < until:
        again = [sys.executable, "-m", "pytest", "-m", marks, "--hypothesis-profile=deep", f"--hypothesis-seed={seed}"]
        print(f"seed {seed}, {(until - time.time()) / 60:.1f} minutes left", flush=True)
        if subprocess.run([*again, "-q", "-n", args.workers, f"--until={until}"], check=False).returncode:
            sys.exit(f"To reproduce, with the name of a FAILED test above:\n{shlex.join(again)} 'TEST'")
        seed += 1
