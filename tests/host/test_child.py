import asyncio
from subprocess import PIPE

from rigd.host import child


def test_killing_a_process_as_it_ends_logs_nothing_and_keeps_its_exit_code(caplog):
    async def end_and_kill():
        process = await asyncio.create_subprocess_exec("sh", "-c", "read _; echo", stdin=PIPE, stdout=PIPE)
        process.stdin.write(b"\n")
        await process.stdout.readline()
        child.kill(process)
        return await process.wait()

    async def repeat():  # With asyncio's own `kill`, about one in fifty goes wrong.
        return {await end_and_kill() for _ in range(500)}

    assert asyncio.run(repeat()) <= {0, -9} and not caplog.messages
