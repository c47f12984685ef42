"""The data folder. docs/internals gives its format, and says why a commit is safe.

npy       the bytes of one file, with its version and checksum
files     a tensor's file at one version, and reading it
drafts    what a commit writes before it counts
log       the commit log
modes     who may read the files
lock      what keeps a second writer out
reserve   the disk space that is kept for deleting
folder    the writer: commits and recovery
replica   a reader beside the writer: whole commits, and what changed since the last look
"""
