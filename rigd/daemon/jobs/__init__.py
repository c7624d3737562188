"""The queue, and jobs from their launch to their end."""
