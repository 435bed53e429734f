"""torch's spawn, on rankrun's ranks.

starting    begins the job
    handing     gives each rank its own pickle and the descriptors in it
children    follows the ranks, which the caller sees as multiprocessing's processes
context     is torch's ProcessContext for those, and raises its exceptions
rank        takes the call and makes it
"""
