"""The commands of `workbench`, each a thin layer over the Python functions."""
