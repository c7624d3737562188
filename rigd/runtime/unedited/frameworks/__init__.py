"""--accum for scripts that accumulate by themselves: Accelerate, Trainer, Lightning and {accum}."""
