"""Collective communication for CPU-side groups, on clusters with mixed networks.

Installing this package gives PyTorch the back end ``"ringway"``; nothing needs to be imported.
"""
