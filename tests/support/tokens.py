"""Entries of a ``--tokens`` file. All tokens start alike, so one search of a log finds any."""

import hashlib


def token_of(label):
    return f"open-sesame-{label}"


def digest_of(label):
    return hashlib.sha256(token_of(label).encode()).hexdigest()


def entry(label, role, prefix=None):
    text = f'[{label}]\nsha256 = "{digest_of(label)}"\nrole = "{role}"\n'
    return text + (f'prefix = "{prefix}"\n' if prefix else "")
