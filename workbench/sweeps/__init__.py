"""Measuring one part alone: a MoE layer under each dispatcher, or a kernel against its twin."""
