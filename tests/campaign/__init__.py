"""Seeded random problems, run in many ways and compared with PyTorch in float64.

Run it as `PYTHONPATH=tests python -m campaign --help`. docs/testing.md describes it.
"""
