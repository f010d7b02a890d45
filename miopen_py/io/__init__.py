"""Reads and writes users' files, and formats tables and pages for people."""
