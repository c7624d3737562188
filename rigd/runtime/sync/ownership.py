"""Records that rigd.train runs this process's training loop, so that the patches leave accumulating to it."""

_claimed = False


def claim_loop() -> None:
    global _claimed
    _claimed = True


def is_loop_claimed() -> bool:
    return _claimed
