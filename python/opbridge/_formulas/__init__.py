"""Python functions behind ops: formulas, their derivatives, and kernels."""
