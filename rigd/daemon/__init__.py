"""The daemon: it samples the rig, asks the policy what should change, applies that and reads it back."""
