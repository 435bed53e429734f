"""Checks that the ranks train one model, on data of their own, with finite numbers.

rank.py           sets the hooks once torch is loaded. The first that is called imports the next seven
trainee.py        passes what the hooks see to the checks, and ends a check that raises
attention.py      closes most hooks while steps are short
probe.py          taps one gradient of each model
finite.py         notes at every step what is not finite, and reports it if the parameters follow
fingerprints.py   describes a few iterations of each model
order.py          compares each training epoch's order with the last one's
tensors.py        reads tensors without waiting for a GPU

driver.py         imports the next two when a rank first has something to say
origin.py         finds the rank where a NaN began
replicas.py       compares the fingerprints
"""
