"""`python -m benchmarks [NAME ...]` runs every benchmark, or the named ones, each in its own process."""

import subprocess
import sys
from pathlib import Path


def main() -> int:
    known = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
    failed = []
    for name in sys.argv[1:] or known:
        if name not in known:
            sys.exit(f"No benchmark {name!r}. Choose among: {', '.join(known)}.")
        print(f"\n{name}", flush=True)
        if subprocess.run([sys.executable, "-c", f"from benchmarks.bench_{name} import main; main()"]).returncode:
            failed.append(name)
    return len(failed)


sys.exit(main())
