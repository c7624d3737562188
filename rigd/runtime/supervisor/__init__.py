"""One process for each job: it starts the ranks, keeps their logs and records how they ended."""
