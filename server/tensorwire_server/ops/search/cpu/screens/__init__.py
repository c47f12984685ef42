"""Screens: each rules out the rows that it can prove to lie beyond a query's limit."""
