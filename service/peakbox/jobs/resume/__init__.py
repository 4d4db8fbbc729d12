"""A job's persistent state in OUTPUT.peakbox, from which it resumes after any interruption.

The rule of this storage: what cannot be recomputed is never deleted or replaced. That is the result
of a camera frame, the result of a file whose content is gone, and each edit, move or deletion that
the user made in the output. Whatever must leave the output goes to the `Archive`.
"""
