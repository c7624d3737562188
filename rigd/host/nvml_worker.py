"""The only process that loads NVML. Each card has a thread, so that one that hangs holds up no other."""

import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
import pynvml

from rigd.host import nvml, nvml_survey, nvml_watch
from rigd.host.nvml_protocol import FAN_LEASE_S, Answer, Glance, Glimpse, Hello, Notice, Question, Survey
from rigd.model.readings import MAX_CARDS, Fault

LEAVING_PATIENCE_S = 3


def _serve(
    gpu: nvml.Gpu, questions: "queue.SimpleQueue[Question | None]", send: Callable[[Answer], None]
) -> None:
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
            with suppress(Exception):
                gpu.give_back_fans()
    if gpu.fans_set_at is not None:
        gpu.give_back_fans()


def _answer(gpu: nvml.Gpu, question: Question) -> Answer:
    try:
        return Answer(
            question.index, gpu.change(question.uuid, question.change) if question.change else gpu.read()
        )
    except pynvml.NVMLError as error:
        return Answer(question.index, fault=nvml.fault_of(error))
    except Exception as error:  # It must cost one row only.
        return Answer(question.index, fault=Fault("failed", f"the NVML binding raised {error!r}"))


def _glance(gpus: list[nvml.Gpu], send: Callable[[Glimpse], None]) -> None:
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
    if sys.argv[1:] == ["--check"]:
        return
    if sys.argv[1:] == ["--survey"]:
        send(nvml_survey.survey(min(driver.card_count, MAX_CARDS)))
        return

    for task in (nvml_watch.watch_xids, nvml_watch.survey_peers):
        threading.Thread(target=task, args=(min(driver.card_count, MAX_CARDS), send), daemon=True).start()
    gpus = list(map(nvml.Gpu, range(min(driver.card_count, MAX_CARDS))))
    queues = [queue.SimpleQueue[Question | None]() for _ in gpus]
    for gpu, questions in zip(gpus, queues, strict=True):
        threading.Thread(target=_serve, args=(gpu, questions, send), daemon=True).start()
    decoder = msgspec.json.Decoder(Question | Glance)
    for line in sys.stdin.buffer:
        with suppress(msgspec.DecodeError):  # A daemon that is killed may leave half a line.
            if isinstance(question := decoder.decode(line), Glance):
                threading.Thread(target=_glance, args=(gpus, send), daemon=True).start()
            else:
                queues[question.index].put(question)
    for questions in queues:
        questions.put(None)
    deadline = time.monotonic() + LEAVING_PATIENCE_S
    while any(gpu.fans_set_at is not None for gpu in gpus) and time.monotonic() < deadline:
        time.sleep(0.02)
    os._exit(0)  # the daemon is gone, and an orderly exit would wait for any call that hangs


if __name__ == "__main__":
    main()
