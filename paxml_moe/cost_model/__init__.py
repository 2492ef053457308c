"""Estimates of a step's memory and time, and the remat policy that follows from them."""
