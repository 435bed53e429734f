"""The template: a process on each node that imports a program's libraries once, and then forks its ranks.

Importing torch takes each rank seconds, and a fork takes milliseconds. Nothing here reads the program's
source or knows a library by its name: what can be shared is observed.

    template, stock         the process, and what it holds
    review, planner, guessing
                            the three stages in which it gets ready for a job
    scout, sandbox, seccomp a fork that runs the start of the program with no effect, to see what it imports
    stand_ins               what it gets in place of a library that only ranks can import
    rehearsal, collecting   the same for a function, and for pytest
    recording, step, taint  one import, with all that it read and did, and which of its modules are unfit
    effects                 holds back what it did
    shelf                   keeps those imports hidden until the program asks for them
    verifying, learning     check each at that moment, and in a rank remember what was missing or wrong
    settings, circumstances, patches, generators, binaries
                            what a program may have changed by then, and whether an import could notice
    origins, memory         what is a library, and what one run teaches the next
    safety, startup, pages  whether a fork can pass for a rank, and how to make it cheap
"""
