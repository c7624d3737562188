"""rigctl as a citizen of the shell."""

import re
import subprocess
from importlib.metadata import version

import pytest

from rigd.cli.main import VERBS, dispatch
from rigd.cli.verbs import completion
from support.harness import BIN, run


@pytest.mark.parametrize("verb", [*VERBS, "power tune", "power energy"])
def test_every_verb_has_help_with_examples(verb, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        dispatch([*verb.split(), "--help"])
    assert f" {verb}" in capsys.readouterr().out.partition("\nexamples:\n")[2]


@pytest.mark.parametrize("verb", [*VERBS, "power tune", "power energy"])
def test_every_verb_completes_the_options_that_its_help_lists(verb, capsys):
    with pytest.raises(SystemExit):
        dispatch([*verb.split(), "--help"])
    listed = re.findall(r"^  (?:-\w(?: \w+)?, )?(--[a-z-]+)", capsys.readouterr().out, re.MULTILINE)
    assert "--help" in listed
    assert sorted(completion.candidates([*verb.split(), "--"], VERBS)) == sorted(listed)


def test_both_programs_tell_the_installed_version():
    for program in ("rigctl", "rigd"):
        assert run(BIN / program, "--version").stdout == f"{program} {version('rigd')}\n"


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("he", "health"),
        ("-H rig2 to", "top topo"),
        ("run train.py --gp", "--gpus"),
        ("run --launcher ''", "ddp none"),
        ("power tune --max-s", "--max-slowdown"),
        ("power energy --d", "--days"),
        ("gpu un", "undrain unaccept"),
        ("gpu drain un", ""),
        ("run --gpus ''", ""),
        ("run train.py -- --gp", ""),
    ],
)
def test_bash_completes_verbs_options_and_choices(line, offered):
    script = f"""source <(rigctl completion bash); COMP_WORDS=(rigctl {line})
        COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _rigctl; echo "${{COMPREPLY[@]}}" """
    assert run("bash", "-c", script).stdout.strip() == offered


def test_a_pipe_gets_no_colour_and_a_closed_one_no_traceback(rig):
    rig.submit("true", hold=True, command=["echo", "{n}"], sweep={"n": list(map(str, range(1000)))})
    for verb in ("status", "jobs", "topo", "health", "power", "events"):
        done = rig.ctl(verb)
        assert done.stdout and "\x1b" not in done.stdout + done.stderr
    assert rig.ctl("jobs").stdout == rig.ctl("jobs", "--all").stdout
    for words in (["jobs"], ["jobs", "--json"]):
        with subprocess.Popen([BIN / "rigctl", *words], env=rig.env(), stdout=-1, stderr=-1) as process:
            process.stdout.close()
            assert (process.stderr.read(), process.wait()) == (b"", 141)
