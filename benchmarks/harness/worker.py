"""The process that `runner.call` starts. Its working folder is temporary."""

import json
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path


def launched() -> float:
    """`time.time()` just before this Python was started."""
    return float(os.environ["BENCHMARK_LAUNCHED"])


def main() -> None:
    job = json.loads(sys.argv[1])
    package = find_spec("lightning_sac")
    if package is None or not Path(package.origin or "").is_relative_to(job["code"]):
        raise SystemExit(f"lightning_sac would not be imported from {job['code']}: {package}")
    module, _, name = job["function"].partition(":")
    result = getattr(import_module(module), name)(**job["arguments"])
    Path("result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
