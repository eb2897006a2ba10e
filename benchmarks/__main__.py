"""`python -m benchmarks [NAME [ARGUMENT ...] ...]` runs the named benchmarks, each in its own process.

A benchmark is a function `bench_NAME` or `long_NAME` in any module here. With no name, all of the first kind run.
"""

import re
import subprocess
import sys
from pathlib import Path


def main() -> int:
    # The modules are not imported here, since a child starts from its parent's peak of memory.
    known = {
        name: (path.stem, kind)
        for path in sorted(Path(__file__).parent.glob("*.py"))
        for kind, name in re.findall(r"^def (bench|long)_(\w+)", path.read_text(encoding="utf-8"), re.MULTILINE)
    }
    runs: list[tuple[str, list[int | str]]] = []
    for word in sys.argv[1:] or sorted(name for name, (_, kind) in known.items() if kind == "bench"):
        if word in known:
            runs.append((word, []))
        elif runs:
            runs[-1][1].append(int(word) if word.isdecimal() else word)
        else:
            sys.exit(f"No benchmark {word!r}. Choose among: {', '.join(sorted(known))}.")
    failed = 0
    for name, arguments in runs:
        module, kind = known[name]
        print(f"\n{name}", flush=True)
        code = f"from benchmarks.{module} import {kind}_{name} as run; run(*{arguments!r})"
        failed += subprocess.run([sys.executable, "-c", code]).returncode != 0
    return failed


sys.exit(main())
