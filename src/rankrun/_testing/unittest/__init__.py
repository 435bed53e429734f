"""Implements the `rankrun.testing.ranks` decorator, which runs unittest methods on ranks.

unittest has no hooks and no way to name a running test to another process, so the test itself is sent.

    methods       in the caller: sends a method to ranks, and raises their merged result
    case_pickle   pickles the method with its instance and its class's data
    bodies        finds the undecorated method
    rank          in a rank: runs it
"""
