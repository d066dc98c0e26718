"""Runs and studies, their files, and what can be concluded from them. No Paddle, no widgets."""
