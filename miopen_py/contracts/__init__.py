"""What a problem, a solver and a target must provide, with the helpers for writing one."""
