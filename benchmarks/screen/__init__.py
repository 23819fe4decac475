"""The screen: its accuracy under wrong edges, and its cost."""
