"""Chains of layers whose intermediate tensors stay in a core's own cache."""
