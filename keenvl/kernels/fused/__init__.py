"""Triton kernels. Each file holds one operation's kernel and its launcher.

Sizes that vary from call to call are never specialised, so a new prompt length compiles nothing.
"""
