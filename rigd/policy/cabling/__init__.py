"""Which physical cards the configuration means, and which budgets each of them may draw from."""
