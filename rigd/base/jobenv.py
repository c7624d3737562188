"""Records which of a job's variables rigd has set, so that a job submitted from it gets its own."""

import json
import zlib
from collections.abc import Mapping

# JSON. For each variable that rigd set: a checksum of its value, and the user's value or null.
_RECORD_VARIABLE = "RIGD_SET_VARIABLES"


def with_record(env: Mapping[str, str], users: Mapping[str, str]) -> dict[str, str]:
    """Returns a rank's environment with a record of how it differs from the user's."""
    changed = {name: value for name, value in env.items() if users.get(name) != value}
    record = {name: (_checksum(value), users.get(name)) for name, value in changed.items()}
    return {**env, _RECORD_VARIABLE: json.dumps(record)}


def users_own(env: Mapping[str, str]) -> dict[str, str]:
    """Undoes what rigd set in the job that `env` comes from. What the job has changed since is kept."""
    own = dict(env)
    try:
        record = json.loads(own.pop(_RECORD_VARIABLE, "{}"))
    except (ValueError, RecursionError):
        return own
    for name, entry in record.items() if isinstance(record, dict) else ():
        match entry:
            case [checksum, before] if name in own and _checksum(own[name]) == checksum:
                del own[name]
                if isinstance(before, str) and "\0" not in before:
                    own[name] = before
    return own


def _checksum(value: str) -> int:
    return zlib.crc32(value.encode(errors="backslashreplace"))
