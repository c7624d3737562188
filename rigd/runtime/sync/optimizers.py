"""Which optimizers can take gradients in 4 bits.

Muon, SOAP and Shampoo whiten each gradient matrix, which amplifies the rounding noise in its weak directions.
An optimizer that updates each value by itself does not.
"""

import gc
import re
from collections.abc import Iterable

from torch.optim import Optimizer

# A class must match by package and by name: GaLore's AdamW, for one, projects its gradients.
_PACKAGES = ("torch", "torchao", "bitsandbytes", "apex", "deepspeed", "lion_pytorch")
_NAMES = re.compile(
    r"_?(Paged|Fused|DeepSpeedCPU|Sparse)?"
    r"(A?SGD|[NR]?Adam|AdamW|Adamax|Adagrad|Adadelta|AdEMAMix|RMSprop|Rprop|Lion)(\d+bit|Fp8)?"
    r"|ZeroRedundancyOptimizer"  # It only wraps another optimizer, which is judged by itself.
)


def find_all() -> list[Optimizer]:
    """Returns this process's optimizers, for code that has not seen them being made."""
    return [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]


def find_not_elementwise(optimizers: Iterable[Optimizer]) -> str | None:
    """Names an optimizer that is not known to work element by element, or returns None if all are."""
    kinds = [type(optimizer) for optimizer in optimizers]
    for kind in kinds:
        if not (kind.__module__.partition(".")[0] in _PACKAGES and _NAMES.fullmatch(kind.__name__)):
            return kind.__name__
    return None if kinds else "the script's own update"
