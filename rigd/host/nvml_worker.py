"""The only process that loads NVML. Each card has a thread, so that one that hangs holds up no other."""

import functools
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NoReturn

import msgspec
import pynvml

from rigd.host import nvml, nvml_survey, nvml_watch
from rigd.host.nvml_protocol import (
    FAN_LEASE_S,
    Answer,
    FansReleased,
    Glance,
    Glimpse,
    Hello,
    Notice,
    Question,
    Survey,
)
from rigd.model.readings import MAX_CARDS, Fault

LEAVING_PATIENCE_S = 60  # A worker that has lost its daemon tries this long to release the fans.
_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP

Send = Callable[[Hello | Answer | Glimpse | Notice | Survey], None]


def _serve(gpu: nvml.Gpu, questions: "queue.SimpleQueue[Question | None]", send: Send) -> None:
    """Answers until it gets None. Fans that a dead or hung daemon has set go back to the card."""
    while True:
        # The binding raises other errors than its own too, and the next reading shows any trouble.
        with suppress(Exception):
            if (question := questions.get(timeout=None if gpu.fans_set_at is None else 1)) is None:
                break
            send(_answer(gpu, question))
            if not question.change:
                gpu.sample_traffic()
        if gpu.fans_set_at is not None and time.monotonic() - gpu.fans_set_at > FAN_LEASE_S:
            _try_release(gpu.release_fans, send)
    if gpu.fans_set_at is not None:
        _release(gpu.release_fans, send)


def _try_release(release: Callable[[], str | None], send: Send) -> bool:
    """Returns False if another try may work."""
    try:
        if uuid := release():
            send(FansReleased(uuid))
    except pynvml.NVMLError as error:
        return nvml.fault_of(error).kind not in ("hung", "failed")
    return True


def _release(release: Callable[[], str | None], send: Send) -> None:
    while not _try_release(release, send):
        time.sleep(0.5)


def _start(task: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=task, args=arguments, daemon=True)
    thread.start()
    return thread


def _leave(threads: Iterable[threading.Thread]) -> NoReturn:
    deadline = time.monotonic() + LEAVING_PATIENCE_S
    for thread in threads:
        thread.join(deadline - time.monotonic())
    os._exit(0)  # An orderly exit would wait for any call that hangs.


def _answer(gpu: nvml.Gpu, question: Question) -> Answer:
    try:
        return Answer(
            question.index, gpu.change(question.uuid, question.change) if question.change else gpu.read()
        )
    except pynvml.NVMLError as error:
        return Answer(question.index, fault=nvml.fault_of(error))
    except Exception as error:  # It must cost one row only.
        return Answer(question.index, fault=Fault("failed", f"the NVML binding raised {error!r}"))


def _glance(gpus: list[nvml.Gpu], send: Send) -> None:
    cards: tuple[tuple[float | None, int | None], ...] = ()
    with suppress(Exception):  # The reading that follows shows the trouble.
        cards = tuple(gpu.glance() for gpu in gpus)
    send(Glimpse(cards))


def main() -> None:
    # The library prints warnings of its own to standard output, where they would pass for answers.
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    lock = threading.Lock()

    def send(message: Hello | Answer | Glimpse | Notice | Survey) -> None:
        with lock, suppress(BrokenPipeError):  # The daemon was killed, and the end of the questions follows.
            pipe.write(msgspec.json.encode(message) + b"\n")
            pipe.flush()

    try:
        driver = nvml.start()
    except pynvml.NVMLError as error:
        send(Hello(fault=nvml.fault_of(error)))
        return
    send(Hello(driver))
    count = min(driver.card_count, MAX_CARDS)
    match sys.argv[1:]:
        case ["--survey"]:
            send(nvml_survey.survey(count))
        case ["--release-fans", *uuids]:
            releases = (functools.partial(nvml.release_fans_if_among, index, uuids) for index in range(count))
            _leave([_start(_release, release, send) for release in releases])
        case []:  # With --check, the first line is the whole answer.
            _serve_all(count, send)


def _serve_all(count: int, send: Send) -> None:
    for task in (nvml_watch.watch_xids, nvml_watch.survey_peers):
        _start(task, count, send)
    gpus = list(map(nvml.Gpu, range(count)))
    queues = [queue.SimpleQueue[Question | None]() for _ in gpus]
    threads = [_start(_serve, gpu, questions, send) for gpu, questions in zip(gpus, queues, strict=True)]
    decoder = msgspec.json.Decoder(Question | Glance)
    try:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.default_int_handler)
        for line in sys.stdin.buffer:
            with suppress(msgspec.DecodeError):  # A daemon that is killed may leave half a line.
                if isinstance(question := decoder.decode(line), Glance):
                    _start(_glance, gpus, send)
                else:
                    queues[question.index].put(question)
    finally:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        for questions in queues:
            questions.put(None)
        _leave([thread for gpu, thread in zip(gpus, threads, strict=True) if gpu.may_have_set_fans])


if __name__ == "__main__":
    main()
