"""What rigd exports for HTCondor, read by HTCondor's own client tools."""

import os

import pytest

from support.harness import ROOT, TOOLS, environment, needs_tools, run

pytestmark = [needs_tools, pytest.mark.slow]


def test_htcondor_takes_the_submit_file_and_the_exported_configuration(rig):
    assert rig.ctl("gpu", "drain", 1).returncode == 0
    config = rig.write("condor_config", rig.ctl("export", "htcondor").stdout)
    env = environment(CONDOR_CONFIG=str(config), _CONDOR_ALLOW_SUBMIT_AS_ROOT="true", HOME=str(rig.folder))

    evaluate = (TOOLS / "conda/bin/python", TOOLS / "conda/bin/classad_eval", "-quiet")

    def value(name):
        done = run(TOOLS / "conda/bin/condor_config_val", name, env=env)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    assert value("OFFLINE_MACHINE_RESOURCE_GPUs") == rig.column("uuid")[1][:12]
    assert "condor_gpu_discovery" in value("MACHINE_RESOURCE_INVENTORY_GPUs")
    check = [value("STARTD_CRON_RIGD_EXECUTABLE"), *value("STARTD_CRON_RIGD_ARGS").split()]
    for expected in ("false", "true"):
        ad = "; ".join(run(*check, env=rig.env()).stdout.splitlines())
        judged = run(*evaluate, f"[{ad}]", value("START"), env=env)
        assert expected in judged.stdout.lower()
        assert rig.ctl("gpu", "undrain", 1).returncode == 0
    os.chmod(rig.folder.parent, 0o755)
    os.chmod(rig.folder, 0o777)
    submit = (TOOLS / "conda/bin/condor_submit", "-dry-run", "-", ROOT / "examples/htcondor/train.sub")
    done = run(*submit, env=env, cwd=rig.folder, user=65534)
    assert done.returncode == 0, done.stderr
    for line in ("JobUniverse=11", "MinHosts=2", "RequestGPUs=4", 'ParallelShutdownPolicy="WAIT_FOR_ALL"'):
        assert line in done.stdout
