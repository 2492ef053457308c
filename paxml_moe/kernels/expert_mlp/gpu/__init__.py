"""The fused back end for Hopper GPUs, in Mosaic GPU. Operands are bfloat16, and sums float32."""
