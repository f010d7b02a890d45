"""A handle's view of its find-dbs, and what makes a stored measurement current."""
