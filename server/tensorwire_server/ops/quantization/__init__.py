"""Symmetric quantisation to int16 and int8, with the same bits on every back end."""
