"""Reads and writes users' files, whatever they hold."""
