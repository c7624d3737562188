"""The only process that loads NVML. Each card has a thread, so that one that hangs holds up no other."""

import os
import queue
import sys
import threading
from collections.abc import Callable

import msgspec
import pynvml

from rigd.host import nvml, nvml_survey, nvml_watch
from rigd.host.nvml_protocol import Answer, Hello, Notice, Question, Survey
from rigd.model.readings import MAX_CARDS, Fault


def _serve(index: int, questions: "queue.SimpleQueue[Question]", send: Callable[[Answer], None]) -> None:
    gpu = nvml.Gpu(index)
    while True:
        question = questions.get()
        try:
            reading = gpu.change(question.uuid, question.change) if question.change else gpu.read()
            answer = Answer(index, reading)
        except pynvml.NVMLError as error:
            answer = Answer(index, fault=nvml.fault_of(error))
        except Exception as error:  # the binding raises others too, and they must cost one row only
            answer = Answer(index, fault=Fault("failed", f"the NVML binding raised {error!r}"))
        send(answer)
        if not question.change:
            gpu.sample_traffic()


def main() -> None:
    # The library prints warnings of its own to standard output, where they would pass for answers.
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    lock = threading.Lock()

    def send(message: Hello | Answer | Notice | Survey) -> None:
        with lock:
            try:
                pipe.write(msgspec.json.encode(message) + b"\n")
                pipe.flush()
            except BrokenPipeError:
                os._exit(0)  # the daemon was killed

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
    queues: list[queue.SimpleQueue[Question]] = []
    for index in range(min(driver.card_count, MAX_CARDS)):
        queues.append(queue.SimpleQueue())
        threading.Thread(target=_serve, args=(index, queues[index], send), daemon=True).start()
    for line in sys.stdin.buffer:
        question = msgspec.json.decode(line, type=Question)
        queues[question.index].put(question)
    os._exit(0)  # the daemon is gone, and an orderly exit would wait for any call that hangs


if __name__ == "__main__":
    main()
