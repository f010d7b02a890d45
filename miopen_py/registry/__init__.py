"""Where solvers and targets come from: the registry, plug-ins and the built-in families."""
