"""Stands in for `docker` or `podman` inside a job, so that containers get the job's cards and no others.

It runs as a script of its own, and so imports nothing of rigd's. Its first argument is a `Setting` as JSON.
"""

import csv
import io
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Container, Sequence
from typing import Any, TypedDict

CARDS_LABEL = "rigd.cards"
EXIT_NOT_RUN = 125  # Both engines use this code too, for a container that they could not run.
_CDI_CARD = "nvidia.com/gpu="
_VISIBLE = "NVIDIA_VISIBLE_DEVICES"
_UUID = re.compile(r"GPU-[0-9a-f-]{36}")
# The options of both engines that take no value.
_GLOBAL_FLAGS = (
    "-D -h -r -v --debug --help --noout --remote --syslog --tls --tlsverify --transient-store --version"
)
_RUN_FLAGS = (
    "-d -i -P -q -t --detach --disable-content-trust --env-host --help --http-proxy --init --interactive "
    "--no-healthcheck --no-hostname --no-hosts --oom-kill-disable --passwd --privileged --publish-all "
    "--quiet --read-only --read-only-tmpfs --replace --rm --rmi --rootfs --sig-proxy --tls-verify --tty "
    "--unsetenv-all --use-api-socket"
)
_START_FLAGS = "-a -i -l --all --attach --help --interactive --latest --running --sig-proxy"

Option = tuple[str, str | None, list[str]]  # Its name, its value, and its words as they were typed.


class Setting(TypedDict):
    engine: str  # The path of the real program.
    is_podman: bool
    label: str  # It marks the containers that this attempt of the job has made.
    uuids: list[str]
    card_ids: list[str]  # The same cards, as the job's CUDA_VISIBLE_DEVICES has them.
    has_every_card: bool
    record: str  # The file that gets a `Use` as one line of JSON for each call.


class Use(TypedDict):
    global_options: list[str]  # They choose the engine's daemon, as --context does.
    started: list[str]  # The containers that were made earlier, and so lack this job's label.


class Refusal(Exception):
    pass


def split_options(words: Sequence[str], flags: Container[str]) -> tuple[list[Option], list[str]]:
    """Returns the options up to the first other word, and the words from there on."""
    options, rest = list[Option](), list(words)
    while rest and rest[0].startswith("-") and rest[0] not in ("-", "--"):
        typed = [word := rest.pop(0)]
        name, has_value, value = word.partition("=")
        if not word.startswith("--"):  # Short flags can be joined, as in -it, before one option with a value.
            place = next((n for n in range(1, len(word)) if f"-{word[n]}" not in flags), len(word) - 1)
            name, value = f"-{word[place]}", word[place + 1 :].removeprefix("=")
            has_value = value
        # No value looks like an option, so a flag that is newer than the lists above swallows none.
        if not has_value and name not in flags and rest and not re.match("--[a-z]", rest[0]):
            typed.append(value := rest.pop(0))
        options.append((name, value or None, typed))
    return options, rest


def _words(options: Sequence[Option]) -> list[str]:
    return [word for _, _, typed in options for word in typed]


def _select(card_ids: Sequence[str], setting: Setting) -> list[str]:
    """Returns the UUIDs that a container's list of cards stands for. Numbers count among the job's cards."""
    uuids = setting["uuids"]
    if card_ids and not uuids:
        raise Refusal("the container asks for a card, and this job has --gpus none. Give the job a card.")
    if "all" in card_ids or list(card_ids) == setting["card_ids"]:
        return uuids
    known = {str(number): uuid for number, uuid in enumerate(uuids)} | {uuid: uuid for uuid in uuids}
    if foreign := [each for each in card_ids if each not in known]:
        raise Refusal(
            f"the container asks for card {foreign[0]!r}, which is not one of this job's. "
            f"Use `--gpus all`, or numbers below {len(uuids)}, which count among the job's cards."
        )
    return [known[each] for each in card_ids]


def _rewrite_gpus(value: str, setting: Setting) -> tuple[list[str], str]:
    """Returns the cards that --gpus gets, and its new value."""
    fields = [field.partition("=") for field in next(csv.reader([value]))]
    listed = [rest for key, _, rest in fields if key == "device"]
    bare = [key for key, has_value, _ in fields if not has_value]
    count = next(iter([rest for key, _, rest in fields if key == "count"] or bare), "1")
    if listed or setting["is_podman"]:  # Without its quotes, device=0,1 falls apart into two fields.
        cards = _select([*",".join(listed).split(",") * bool(listed), *bare] or ["all"], setting)
    else:
        cards = _select([str(n) for n in range(int(count))] if count.isdecimal() else ["all"], setting)
    if setting["is_podman"]:
        return cards, ",".join(cards)
    kept = ["".join(field) for field in fields if field[1] and field[0] not in ("device", "count")]
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow([f"device={','.join(cards)}", *kept])
    return cards, line.getvalue() if cards else value


def rewrite_run(words: Sequence[str], setting: Setting) -> list[str]:
    """Returns the arguments of `run` or `create`, with the job's label and with its cards for any others."""
    options, rest = split_options(words, _RUN_FLAGS.split())
    result, cards, visible, sees_all = ["--label", setting["label"]], list[str](), None, False
    for name, value, typed in options:
        if name == "--gpus" and value:
            chosen, value = _rewrite_gpus(value, setting)
            cards, typed = cards + chosen, [name, value]
        elif name == "--device" and value and value.startswith(_CDI_CARD):
            chosen = _select([value.removeprefix(_CDI_CARD)], setting)
            cards, typed = cards + chosen, [word for uuid in chosen for word in (name, _CDI_CARD + uuid)]
        elif name in ("-e", "--env") and value and value.startswith(f"{_VISIBLE}="):
            listed = value.partition("=")[2]
            visible = [] if listed in ("", "none", "void") else _select(listed.split(","), setting)
        elif name == "--runtime" and "nvidia" in (value or "") and visible is None:
            visible = setting["uuids"]
        sees_all |= name == "--privileged" or bool(
            name == "--device" and re.match(r"/dev/nvidia\d", value or "")
        )
        result += typed
    cards = cards or visible or (setting["uuids"] if sees_all else [])
    # NVIDIA's runtime goes by this variable, which CUDA images set to "all". The last setting wins.
    if cards or visible is None:
        result += ["--env", f"{_VISIBLE}={','.join(cards or setting['uuids'])}"]
    if sees_all:  # It has the device nodes, so CUDA can only be asked to keep to the job's cards.
        result += ["--env", f"CUDA_VISIBLE_DEVICES={','.join(cards)}"]
    return [*result, "--label", f"{CARDS_LABEL}={','.join(cards)}", *rest]


def cards_of(container: dict[str, Any]) -> list[str]:
    """Returns the cards that a container was made with, from `inspect`. "all" stands for unknown ones."""
    config, host = container.get("Config") or {}, container.get("HostConfig") or {}
    if listed := (config.get("Labels") or {}).get(CARDS_LABEL):
        return str(listed).split(",")
    if requests := host.get("DeviceRequests"):
        return [
            card.removeprefix(_CDI_CARD) for each in requests for card in each.get("DeviceIDs") or ["all"]
        ]
    asked = " ".join((host.get("Runtime") or "", *(config.get("CreateCommand") or ())))
    if re.search(r"^nvidia|--gpus|nvidia\.com/gpu", asked):
        return _UUID.findall(" ".join((asked, *(config.get("Env") or ())))) or ["all"]
    return []


def _check_start(words: Sequence[str], engine: Sequence[str], setting: Setting) -> list[str]:
    """Refuses to start a container on other cards. Returns the ids of those that this job will start."""
    names, rest = list[str](), list(words)
    while rest := split_options(rest, _START_FLAGS.split())[1]:
        names.append(rest.pop(0))
    if "--help" in words:
        return []
    try:
        found = json.loads(subprocess.check_output([*engine, "container", "inspect", *names]))
    except (subprocess.CalledProcessError, ValueError):
        raise Refusal("the cards of that container cannot be looked up. Check its name.") from None
    for container in found:
        if not (setting["has_every_card"] or set(cards_of(container)) <= set(setting["uuids"])):
            raise Refusal(
                f"container {container.get('Name', '').lstrip('/')!r} keeps the cards that it was made with, "
                "and they are not this job's. Make a new one with `run`, or give the job those cards."
            )
    return [each.get("Id", "") for each in found if not (each.get("State") or {}).get("Running")]


def command_for(words: Sequence[str], setting: Setting) -> list[str]:
    options, rest = split_options(words, _GLOBAL_FLAGS.split())
    length = 2 if rest[:1] == ["container"] else 1
    engine, verb, arguments = [setting["engine"], *_words(options)], rest[:length], rest[length:]
    use = Use(global_options=_words(options), started=[])
    match verb[-1:]:
        case ["run" | "create"]:
            arguments = rewrite_run(arguments, setting)
        case ["start" | "restart"]:
            use["started"] = _check_start(arguments, engine, setting)
        case _:
            return [setting["engine"], *words]
    with open(setting["record"], "a") as file:
        print(json.dumps(use), file=file)
    return [*engine, *verb, *arguments]


def main() -> None:
    setting: Setting = json.loads(sys.argv[1])
    try:
        command = command_for(sys.argv[2:], setting)
    except (Refusal, OSError, csv.Error) as error:
        print(f"rigd: {error}", file=sys.stderr)
        sys.exit(EXIT_NOT_RUN)
    if os.environ.get("CUDA_VISIBLE_DEVICES") == ",".join(setting["card_ids"]) != ",".join(setting["uuids"]):
        # `-e CUDA_VISIBLE_DEVICES` passes this on, and inside the container the cards count from 0.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(len(setting["uuids"]))))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(command[0], command)


if __name__ == "__main__":
    main()
