"""Samples where the ranks spend their time, and finds who or what holds the job up.

in a rank     places.py says what one sample shows, and rank.py sums the samples up
in an agent   agent.py adds what the kernel counts, and looks at a DataLoader's workers
the driver    rounds.py asks all ranks at once, so no clocks need agree. It gives their answers to
              stragglers.py, starvation.py and growth.py, which make the findings, and to course.py
"""
