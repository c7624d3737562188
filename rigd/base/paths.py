"""Where the configuration, the state and the socket are by default."""

import os

PACKAGE = os.path.dirname(os.path.dirname(__file__))  # The folder that holds all of rigd's code.
SYSTEM_CONFIG = "/etc/rigd/rigd.toml"
SYSTEM_SOCKET = "/run/rigd/rigd.sock"
GROUP = "rigd"  # Members of this group may use that socket.
ADMIN_GROUP = "rigd-admin"


def _xdg(variable: str, fallback: str) -> str:
    folder = os.environ.get(variable, "")
    # The XDG specification has relative values ignored.
    return os.path.join(folder if os.path.isabs(folder) else os.path.expanduser(fallback), "rigd")


def config_file() -> str:
    if os.geteuid() == 0:
        return SYSTEM_CONFIG
    return os.path.join(_xdg("XDG_CONFIG_HOME", "~/.config"), "rigd.toml")


def state_dir() -> str:
    return "/var/lib/rigd" if os.geteuid() == 0 else _xdg("XDG_STATE_HOME", "~/.local/state")


def own_socket() -> str:
    """Returns the socket's path for a daemon that this user starts."""
    if os.geteuid() == 0:
        return SYSTEM_SOCKET
    return os.path.join(_xdg("XDG_RUNTIME_DIR", "~/.local/state"), "rigd.sock")


def find_socket(given: str | None = None) -> str:
    if path := given or os.environ.get("RIGD_SOCKET"):
        return path
    return own_socket() if os.path.exists(own_socket()) else SYSTEM_SOCKET
