"""From a problem and a config to a list of launches, and to an estimate of their time."""
