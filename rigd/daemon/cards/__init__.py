"""Which cards the rig has, and where they are."""
