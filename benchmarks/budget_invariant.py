"""Checks the budgets over many more random sequences than the tests do.

.venv/bin/python benchmarks/budget_invariant.py [--sequences 10000] [--seed 0] [--processes N]
"""

from support import budget_trial

if __name__ == "__main__":
    budget_trial.main()
