"""A rig without hardware, placed beneath the real NVML binding, the sysfs reader and torch."""
