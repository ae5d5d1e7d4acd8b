"""Correct programs, each run plain and in every mode of the guard. The guard must change nothing about them.

A program is one function under `@correct_program`, in the file of its subject:

    @correct_program(since=(2, 4))
    def test_gather(run):
        x = run.leaf(3, 4)
        x.gather(1, run.ids(4, 3, 2)).sum().backward()
        return x

Whatever it returns or passes to `run.record` is compared, gradients included. `rows.py` lists a row's options,
`modes.py` the modes, and `comparison.py` what must be the same.
"""
