"""All I/O with the machine: NVML, sysfs and processes."""
