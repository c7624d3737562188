"""What PCIe links should carry, and what they do."""
