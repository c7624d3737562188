"""Holds the gradients that --accum keeps out of a script's sight."""

from collections.abc import Container

from torch import Tensor


class Sums:
    def __init__(self) -> None:
        self.earlier: dict[Tensor, Tensor] = {}  # each parameter's sum over the steps before this one
        self.lifted: dict[Tensor, Tensor] = {}  # each parameter's gradient from this step
        self.mixed: set[Tensor] = set()  # parameters whose earlier sum is a part of this step's gradient
        self._own: dict[Tensor, Tensor] = {}  # the tensors that have been put back as .grad

    def lift(self, parameter: Tensor) -> None:
        if (gradient := parameter.grad) is not None:
            # A gradient from torch may lie in a CUDA graph's memory or in DDP's bucket, and the next pass
            # overwrites those.
            self.lifted[parameter] = gradient if self._own.get(parameter) is gradient else gradient.clone()
            parameter.grad = None
        self._own.pop(parameter, None)

    def put_back(self, parameter: Tensor, earlier_too: bool) -> None:
        gradients = [self.lifted.pop(parameter, None)]
        if earlier_too and parameter in self.earlier:
            gradients.append(self.earlier.pop(parameter))
            self.mixed.add(parameter)
        for gradient in gradients:
            if gradient is not None and parameter.grad is None:
                parameter.grad = self._own[parameter] = gradient
            elif gradient is not None:
                parameter.grad.add_(gradient)  # type: ignore[union-attr]

    def take_back(self, parameter: Tensor) -> None:
        """Hides the earlier sum again, where this step has not added to it."""
        self.lift(parameter)
        self.end_step(parameter)

    def end_step(self, parameter: Tensor) -> None:
        self.mixed.discard(parameter)
        self._own.pop(parameter, None)
        if (gradient := self.lifted.pop(parameter, None)) is not None:
            earlier = self.earlier.get(parameter)
            self.earlier[parameter] = gradient if earlier is None else earlier.add_(gradient)

    def release(self) -> None:
        """Lets go of the tensors that stay on their parameters, so that zero_grad frees them."""
        self._own.clear()

    def keep_only(self, parameters: Container[Tensor]) -> None:
        for held in (self.earlier, self.lifted):
            for parameter in [each for each in held if each not in parameters]:
                del held[parameter]
                self.mixed.discard(parameter)
