"""Enters a job as it imports its libraries, and adds the safeguards that every job gets."""
