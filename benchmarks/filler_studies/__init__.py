"""The FILLER paper's Figures 1, 3, 4 and 5 and Tables 4, 5 and 6, from runs of SAGE."""
