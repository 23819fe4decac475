"""Checking and preparing graphs, and changing their edges."""
