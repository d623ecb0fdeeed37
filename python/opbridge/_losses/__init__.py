"""The bundled losses that choose their own shape or call matmuls, which no one kernel can."""
