"""Agents that make a Triton kernel faster, and a judge that proves it."""
