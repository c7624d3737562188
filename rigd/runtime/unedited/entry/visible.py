"""Keeps a job on its own cards where its script sets CUDA_VISIBLE_DEVICES to numbers of its own."""

import os

from rigd.runtime import job, jobfiles


def attach(_torch: object) -> None:
    brief, asked = job.read_brief(), os.environ.get("CUDA_VISIBLE_DEVICES", "")
    words = [word.strip() for word in asked.split(",")]
    if not (brief and brief["card_numbers"] and all(word.isdecimal() for word in words)):
        return
    if set(words) <= set(os.environ.get(jobfiles.VISIBLE_VARIABLE, "").split(",")):
        return  # It picked from the numbers that it was given.
    given = ",".join(among(brief["card_numbers"], list(map(int, words))))
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ[jobfiles.VISIBLE_VARIABLE] = given
    if given != ",".join(words):
        line = f"The script sets CUDA_VISIBLE_DEVICES={asked}. Among the job's own cards, that is {given}."
        job.say_once(brief, "visible", line)


def among(cards: list[str], asked: list[int]) -> list[str]:
    """Returns the job's cards for these numbers, which count from its first card and wrap around."""
    chosen = [cards[number % len(cards)] for number in asked]
    return chosen if len(set(chosen)) == len(chosen) else cards[: len(asked)]
