"""Health: watchers that remember a little, and pure rules that turn what they hold into findings."""
