"""Depthwise layers and other narrow groups, in every direction."""
