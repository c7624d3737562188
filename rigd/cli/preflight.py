"""Looks at the job's interpreter before anything is queued."""

import functools
import subprocess

from rigd.errors import BadInput

# Importing torch takes seconds, so this finds it and reads its version file instead. It has to parse
# in any Python, and it answers on its last lines.
_PROBE = """
import ctypes, importlib.util, os, runpy, sys
sys.path[0] = sys.argv[1]
spec = importlib.util.find_spec("torch")
if spec is None or not spec.origin:
    print("absent")
else:
    try:
        facts = runpy.run_path(os.path.join(os.path.dirname(spec.origin), "version.py"))
    except Exception:
        facts = {"cuda": "unknown"}
    cuda = facts.get("cuda")
    print(facts.get("__version__"))
    try:
        ctypes.CDLL("libcuda.so.1") if cuda else None
        print("cuda" if cuda else "cpu")
    except OSError:
        print("no-libcuda")
"""
_WARNINGS = {
    "cpu": "this torch is built without CUDA, so the job will train on the CPU.",
    "no-libcuda": "this torch sees no CUDA (libcuda.so.1 does not load), so the job will train on the CPU.",
}


def check_torch(python: str, script_dir: str) -> str | None:
    """Refuses a Python without torch. Returns a warning for a torch that will not see the cards."""
    return _WARNINGS.get(_ask(python, script_dir)[-1])


def torch_version(python: str, script_dir: str) -> str:
    return _ask(python, script_dir)[0]


@functools.cache
def _ask(python: str, script_dir: str) -> list[str]:
    advice = "Activate the environment that has torch, give --python, or use --launcher none."
    try:
        probe = subprocess.run(
            [python, "-c", _PROBE, script_dir], stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BadInput(f"{python} does not run: {getattr(error, 'strerror', 'it hangs')}.", advice) from None
    answer = probe.stdout.decode(errors="replace").split()[-2:]
    if probe.returncode or not answer:
        raise BadInput(f"{python} does not work as Python 3 (exit code {probe.returncode}).", advice)
    if answer[-1] == "absent":
        raise BadInput(f"{python} has no torch.", advice)
    return answer
