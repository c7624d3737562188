"""Looks at the job's interpreter before anything is queued."""

import subprocess

from rigd.errors import BadInput

# Importing torch takes seconds, so this finds it and reads its version file instead. It has to parse
# in any Python, and it answers on its last line.
_PROBE = """
import ctypes, importlib.util, os, runpy, sys
sys.path[0] = sys.argv[1]
spec = importlib.util.find_spec("torch")
if spec is None or not spec.origin:
    print("absent")
else:
    try:
        cuda = runpy.run_path(os.path.join(os.path.dirname(spec.origin), "version.py")).get("cuda")
    except Exception:
        cuda = "unknown"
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
    advice = "Activate the environment that has torch, give --python, or use --launcher none."
    try:
        probe = subprocess.run(
            [python, "-c", _PROBE, script_dir], stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BadInput(f"{python} does not run: {getattr(error, 'strerror', 'it hangs')}.", advice) from None
    answer = probe.stdout.decode(errors="replace").split()[-1:]
    if probe.returncode or not answer:
        raise BadInput(f"{python} does not work as Python 3 (exit code {probe.returncode}).", advice)
    if answer == ["absent"]:
        raise BadInput(f"{python} has no torch.", advice)
    return _WARNINGS.get(answer[0])
