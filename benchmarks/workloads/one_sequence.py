"""The transformer with a micro-batch of one sequence, as a model that fills its card has to take."""

from functools import partial

import common

# isort: split
import torch

import transformer

STEPS = 3000

if __name__ == "__main__":
    options = common.parse_options(STEPS)
    torch.manual_seed(options.seed)
    common.train(*transformer.build(options.lr), options, partial(transformer.loss_of, batch=1))
