"""The collectives that a job without DDP really makes, and the one change that would save most of them."""

from dataclasses import astuple, dataclass, replace
from typing import Literal

from rigd.costmodel import methods
from rigd.costmodel.methods import Method

Library = Literal["fsdp1", "fsdp2", "deepspeed"]
WEIGHT_METHOD = "int8"  # Four bits cost a fine-tune 4% of its loss, and eight cost nothing.


@dataclass(frozen=True)
class Traffic:
    """The bytes that one rank sends in an iteration, as on a ring."""

    collectives: int = 0
    gathered_bytes: float = 0
    reduced_bytes: float = 0
    other_bytes: float = 0
    # Parts of the first two:
    regathered_bytes: float = 0  # gathered in a backward pass
    repeated_bytes: float = 0  # reduced before a step's last pass
    wide_gathered_bytes: float = 0  # in more than 16 bits
    wide_reduced_bytes: float = 0

    def __post_init__(self) -> None:
        if not all(0 <= value < 2**53 for value in astuple(self)):
            raise ValueError("impossible traffic")  # It can come from a file that the user can write.

    @property
    def sent_bytes(self) -> float:
        return self.gathered_bytes + self.reduced_bytes + self.other_bytes

    @property
    def reducing_passes(self) -> int:
        last_bytes = self.reduced_bytes - self.repeated_bytes
        return round(self.reduced_bytes / last_bytes) if last_bytes > 0 else 0

    def once_in_a_step(self, passes: int) -> "Traffic":
        """Returns what would be left if the weights were gathered once, and the gradients reduced once."""
        gathered = 1 - self.regathered_bytes / self.gathered_bytes if self.gathered_bytes else 0
        gathered, reduced = gathered / max(passes, 1), 1 / max(self.reducing_passes, 1)
        return replace(
            self,
            gathered_bytes=gathered * self.gathered_bytes,
            wide_gathered_bytes=gathered * self.wide_gathered_bytes,
            reduced_bytes=reduced * self.reduced_bytes,
            wide_reduced_bytes=reduced * self.wide_reduced_bytes,
            regathered_bytes=0,
            repeated_bytes=0,
        )

    def compressed_bytes(self, method: Method | None, rounds_weights: bool) -> float:
        weights = WEIGHT_METHOD if rounds_weights else None
        return (
            _compressed(self.gathered_bytes, self.wide_gathered_bytes, weights)
            + _compressed(self.reduced_bytes, self.wide_reduced_bytes, method)
            + self.other_bytes
        )


def _compressed(all_bytes: float, wide_bytes: float, method: Method | None) -> float:
    return wide_bytes * methods.sent_share(method, 4) + (all_bytes - wide_bytes) * methods.sent_share(
        method, 2
    )


def find_best_change(traffic: Traffic, library: Library | None, passes: int) -> tuple[str, float]:
    """Returns a change to the script, with the bytes that it would save in an iteration."""
    in_16_bits = traffic.wide_reduced_bytes / 2
    if library == "deepspeed":
        stage_2 = traffic.gathered_bytes - traffic.once_in_a_step(passes).gathered_bytes
        stage_2 *= bool(traffic.regathered_bytes)  # Only stage 3 gathers in the backward pass.
        savings = {
            'ZeRO "stage": 2, if each card has room for all the weights': stage_2,
            'ZeRO "stage": 1, if each card has room for all the weights and gradients': stage_2
            + traffic.repeated_bytes * (not stage_2),
            '"communication_data_type": "bf16"': in_16_bits,
        }
    elif library:
        keep, skip, cast = (
            ("sharding_strategy=SHARD_GRAD_OP", "no_sync()", "MixedPrecision")
            if library == "fsdp1"
            else ("reshard_after_forward=False", "set_requires_gradient_sync(False)", "MixedPrecisionPolicy")
        )
        savings = {
            f"{keep}, if each card has room for all the weights": traffic.regathered_bytes,
            f"{skip} in all but a step's last pass, if each card has room for all the gradients": (
                traffic.repeated_bytes
            ),
            f"{cast} with param_dtype and reduce_dtype of bfloat16": in_16_bits
            + traffic.wide_gathered_bytes / 2,
        }
    else:
        savings = {
            "reducing the gradients only after a step's last pass": traffic.repeated_bytes,
            "reducing the gradients in bfloat16": in_16_bits,
        }
    return max(savings.items(), key=lambda item: item[1])


def speedup(step_s: float, waited_s: float, saved_share: float) -> float:
    """Estimates the gain from sending this share fewer bytes, if the wait falls in proportion."""
    return step_s / (step_s - waited_s * min(saved_share, 1))
