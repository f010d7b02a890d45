"""Tuning on several devices of this machine, or on a cluster."""
