"""Files -> pairs -> tokens -> packed batches, with NumPy alone."""
