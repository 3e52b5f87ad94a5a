"""Triton's source. Only a launch imports it, so that planning needs no Triton.

Arguments in capitals are compiled in. Rows are numbered in 64 bits before a stride multiplies them.
"""
