"""The parts of compare.py: one module for each broker, and what they share."""
