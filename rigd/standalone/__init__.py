"""`rigctl exec`: a launch inside what another scheduler has allocated, without a daemon."""
