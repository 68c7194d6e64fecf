"""Catches the step that went wrong, takes it again, and keeps what that shows.

Read in this order:

1. `keeper`: decides which steps are incidents, and which of those are kept whole.
2. `alarm`: tells a spike from noise.
3. `replay`: takes a micro-batch again, and checks it against what training saw.
4. `non_finite` and `spike`: say where it began, from a `case`.
   `examples` reads the rows of a batch.
5. `writing`: puts the incident on disk.
"""
